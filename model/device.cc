#include "model/device.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/empty.h>
#include <c10/core/AutogradState.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <unistd.h>

#include <cstdlib>

#include "base/error.h"
#include "model/cpu/parallel.h"
#include "model/sizes.h"

namespace quarry {
namespace {

int Count(at::DeviceType type) {
  return c10::impl::hasDeviceGuardImpl(type) ? c10::impl::VirtualGuardImpl(type).deviceCount() : 0;
}

// Of all that this thread has given the device to do so far.
c10::Event End(at::Device device) {
  c10::Event event(device.type());
  event.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return event;
}

void SetUpThread(at::Device device) {
  at::accelerator::setDeviceIndex(device.index());
  // Handing each backward pass to another thread takes longer than a small step.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

}  // namespace

int CudaDevices() { return Count(at::kCUDA); }

void SetUpDevice(at::Device device) {
  if (device.is_cpu()) return;
  // Activations of many sizes come and go, which would leave fixed segments full of holes.
  setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", /*replace=*/0);
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
  if (const int count = Count(device.type()); device.index() >= count) {
    throw InputError("there is no device {}: this build finds {} of that kind here", device.str(),
                     count);
  }
  at::globalContext().lazyInitDevice(device.type());
  SetUpThread(device);
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

void ParallelOnDevice(at::Device device, int64_t count, const std::function<void(int64_t)>& task) {
  if (device.is_cpu()) return ParallelFor(count, task);
  End(device).synchronize();
  ParallelFor(count, [&](int64_t i) {
    SetUpThread(device);
    thread_local const c10::Stream kOwn =
        c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
    const c10::StreamGuard guard(kOwn);
    task(i);
    kOwn.synchronize();
  });
}

uint64_t PeakMemory(at::Device device) {
  if (device.is_cpu()) return 0;
  return c10::getDeviceAllocator(device.type())
      ->getDeviceStats(device.index())
      .allocated_bytes[0]
      .peak;
}

void ResetPeakMemory(at::Device device) {
  if (!device.is_cpu()) c10::getDeviceAllocator(device.type())->resetPeakStats(device.index());
}

void ReleaseMemory(at::Device device) {
  if (!device.is_cpu()) c10::getDeviceAllocator(device.type())->emptyCache();
}

bool IsWorthHolding(uint64_t bytes, at::Device device) {
  // A job holds up to four such things, and needs the rest for its work.
  constexpr uint64_t kShare = 12;
  static const uint64_t kTotal =
      device.is_cpu()
          ? sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)
          : c10::getDeviceAllocator(device.type())->getMemoryInfo(device.index()).second;
  return !IsFrugal() && bytes <= kTotal / kShare;
}

at::Tensor Staging(at::IntArrayRef shape, at::ScalarType type, at::Device device) {
  return at::empty(shape, at::TensorOptions(type).pinned_memory(!device.is_cpu()));
}

at::Tensor Upload(const at::Tensor& staged, at::Device device) {
  constexpr size_t kAhead = 4;
  if (device.is_cpu()) return staged;
  const c10::impl::VirtualGuardImpl runtime(device.type());
  static const c10::Stream kCopies =
      runtime.getStreamFromGlobalPool(device, /*isHighPriority=*/true);
  thread_local std::deque<c10::Event> ends;
  ends.push_back(End(device));
  if (ends.size() > kAhead) {
    ends.front().synchronize();
    ends.pop_front();
  }

  const c10::Stream work = runtime.getStream(device);
  const c10::StreamGuard guard(kCopies);
  at::Tensor copy = staged.to(staged.options().device(device).pinned_memory(false),
                              /*non_blocking=*/true);
  End(device).block(work);
  copy.record_stream(work);
  return copy;
}

at::Tensor ToHost(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return Staging(tensor.sizes(), tensor.scalar_type(), tensor.device()).copy_(tensor);
}

void Readings::Add(const at::Tensor& value) {
  if (value.is_cpu()) {
    readings_.push_back({value});
    return;
  }
  const at::Tensor copy =
      Staging({}, at::kDouble, value.device()).copy_(value, /*non_blocking=*/true);
  readings_.push_back({copy, End(value.device())});
}

std::optional<double> Readings::Take(bool all) {
  constexpr size_t kHeldBack = 2;
  if (readings_.empty()) return std::nullopt;
  if (const std::optional<c10::Event>& arrived = readings_.front().arrived) {
    if (!all && readings_.size() <= kHeldBack) return std::nullopt;
    arrived->synchronize();
  }
  const double value = *readings_.front().value.const_data_ptr<double>();
  readings_.pop_front();
  return value;
}

}  // namespace quarry
