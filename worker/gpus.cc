#include "worker/gpus.h"

#include <dlfcn.h>

#include "base/error.h"

namespace quarry {

// Asks the driver itself, which heeds CUDA_VISIBLE_DEVICES, since libtorch takes long to load.
std::vector<std::string> FindGpus() {
  constexpr int kStubLibrary = 34;
  constexpr int kNoDevice = 100;
  void* driver = QUARRY_HAS_CUDA ? dlopen("libcuda.so.1", RTLD_LAZY) : nullptr;
  if (driver == nullptr) return {};
  const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto get_count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  if (start == nullptr || get_count == nullptr) return {};

  int count = 0;
  int status = start(0);
  if (status == 0) status = get_count(&count);
  if (status != 0 && status != kStubLibrary && status != kNoDevice) {
    throw InputError(
        "the NVIDIA driver fails with CUDA error {}; see what nvidia-smi says, or pass --device "
        "cpu",
        status);
  }
  std::vector<std::string> names(count);
  for (int i = 0; i < count; ++i) names[i] = std::format("cuda:{}", i);
  return names;
}

}  // namespace quarry
