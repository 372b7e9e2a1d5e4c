#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>

namespace quarry {

// What work on a libtorch device needs besides its operations. All of it accepts the CPU too.

// Zero in a build without CUDA.
int CudaDevices();

// Makes it this thread's device, and its results repeat exactly. An InputError if it is not there.
void SetUpDevice(at::Device device);

// As ParallelFor, with a stream for each thread, so that work in many small pieces fills the
// device. Tasks may read tensors that were made before, but must hand back none that lie on the
// device.
void ParallelOnDevice(at::Device device, int64_t count, const std::function<void(int64_t)>& task);

// Of this process's tensors. Zero for the CPU.
uint64_t PeakMemory(at::Device device);
void ResetPeakMemory(at::Device device);
// Hands back what the allocators keep for reuse.
void ReleaseMemory(at::Device device);

// Whether something this large should stay on the device between its uses. It changes no result.
bool IsWorthHolding(uint64_t bytes, at::Device device);

// A host tensor that the device can copy from or to while the host goes on.
at::Tensor Staging(at::IntArrayRef shape, at::ScalarType type, at::Device device);

// Copies a Staging tensor beside the device's work. It waits only if the host is several copies
// ahead of that work, which bounds the memory that they take.
at::Tensor Upload(const at::Tensor& staged, at::Device device);

// As `cpu()`, but quicker for a large tensor that is soon let go.
at::Tensor ToHost(const at::Tensor& tensor);

// Brings numbers to the host without leaving the device idle.
class Readings {
 public:
  // `value` is one double.
  void Add(const at::Tensor& value);

  // The oldest that has not been taken. Unless the caller wants `all`, the device's last few stay
  // back, so that it has work while the host waits.
  std::optional<double> Take(bool all);

 private:
  struct Reading {
    at::Tensor value;
    std::optional<c10::Event> arrived;
  };

  std::deque<Reading> readings_;
};

}  // namespace quarry
