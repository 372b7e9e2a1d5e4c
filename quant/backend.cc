#include "quant/backend.h"

#include "base/error.h"
#include "model/device.h"
#include "quant/cpu/cpu_backend.h"
#include "quant/cuda/cuda_backend.h"

namespace quarry {
namespace {

at::Device ParseDevice(const std::string& name) {
  try {
    const at::Device device(name);
    return {device.type(), std::max<at::DeviceIndex>(device.index(), 0)};
  } catch (const c10::Error&) {
    throw InputError("'{}' is not a device; use cpu, or a kind and a number such as cuda:0", name);
  }
}

}  // namespace

const Backend& CpuBackend() {
  static const std::unique_ptr<Backend> kBackend = MakeCpuBackend();
  return *kBackend;
}

std::unique_ptr<Backend> OpenBackend(const std::string& name) {
  if (name == "plain") return std::make_unique<Backend>(PlainOps(), at::kFloat);
  const at::Device device = ParseDevice(name);
  if (device.is_cpu()) return MakeCpuBackend();
  SetUpDevice(device);
#ifdef QUARRY_CUDA
  if (auto fused = device.is_cuda() ? MakeCudaBackend(device) : nullptr) return fused;
#endif
  return std::make_unique<Backend>(PlainOps(device), at::kFloat);
}

}  // namespace quarry
