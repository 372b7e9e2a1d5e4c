#include "stages/device.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <array>
#include <format>

#include "base/error.h"
#include "model/cpu/parallel.h"
#include "model/device.h"
#include "proto/outcome.h"
#include "quant/bit_stream.h"
#include "quant/check.h"
#include "quant/quantized_matrix.h"

namespace quarry {
namespace {

const Backend* job_backend = nullptr;

// libtorch appends a stack trace.
std::string_view FirstLine(std::string_view message) {
  return message.substr(0, message.find('\n'));
}

// Only libtorch's allocator has a type for this. The runtime, cuBLAS and the others have words.
bool IsOutOfMemory(const std::exception& error) {
  constexpr std::array kWords = {"out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED",
                                 "OUT_OF_DEVICE_MEMORY"};
  const std::string_view message = FirstLine(error.what());
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         std::ranges::any_of(kWords, [&](const char* words) { return message.contains(words); });
}

}  // namespace

void WorkerDevice::Open(const std::string& name) {
  try {
    opened_ = OpenBackend(name);
    CheckBackend(*opened_);
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {
    throw std::runtime_error(std::format("{} failed its check: {}", name, FirstLine(error.what())));
  }
}

void WorkerDevice::Run(const Stage& stage, JobContext& job) const {
  if (!opened_) return stage(job);
  const at::Device device = opened_->ops().device();
  ResetPeakMemory(device);
  job_backend = opened_.get();
  try {
    stage(job);
  } catch (const std::exception& error) {
    job_backend = nullptr;
    if (!IsOutOfMemory(error)) throw;
    job.Log(FirstLine(error.what()));
    throw std::bad_alloc();
  }
  job_backend = nullptr;
  job.SetMetric(kDeviceBytesMetric, static_cast<double>(PeakMemory(device)));
  // The next job has other shapes, and another process may share the device.
  ReleaseMemory(device);
}

const Backend& JobBackend() { return job_backend != nullptr ? *job_backend : CpuBackend(); }

at::Tensor DequantizeForJob(const QuantizedLayer& layer, int64_t first, int64_t count) {
  if (!OnDevice()) return DequantizeRows(layer, first, count);
  const at::Device device = JobBackend().ops().device();
  const int64_t rows = std::min(count, layer.outputs - first);
  const int64_t groups = layer.groups();
  const at::Tensor codes = Staging({rows, layer.inputs}, at::kByte, device);
  ParallelRows(rows, layer.inputs, [&, all = codes.data_ptr<uint8_t>()](int64_t i) {
    UnpackBits(&layer.codes[(first + i) * layer.words()], layer.grid.bits,
               std::span(all + i * layer.inputs, layer.inputs));
  });
  const auto send = [&](const auto& values) {
    const auto own = c10::ArrayRef(values).slice(first * groups, rows * groups);
    return at::tensor(own).view({rows, groups}).to(device);
  };
  return QuantizedMatrix{layer.grid, codes.to(device), send(layer.scales), send(layer.zeros)}
      .Dequantize();
}

}  // namespace quarry
