#include "tests/unit/test_device.h"

#include "model/device.h"

namespace quarry {

// The first CUDA card if there is one, and otherwise the code for any device, on the CPU.
const Backend& Device() {
  static const auto kBackend = OpenBackend(CudaDevices() > 0 ? "cuda:0" : "plain");
  return *kBackend;
}

}  // namespace quarry
