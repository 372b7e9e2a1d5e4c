#pragma once

#include <memory>
#include <string>

#include "quant/backend.h"
#include "quant/quantized_layer.h"
#include "stages/stage.h"

namespace quarry {

// Where a worker computes the stages that suit a GPU: the CPU, until another is opened.
class WorkerDevice {
 public:
  // An InputError if it is absent, and another error if its results differ from the reference.
  void Open(const std::string& name);

  bool shares_host_memory() const { return !opened_ || opened_->ops().device().is_cpu(); }

  // Runs a stage with this as its JobBackend. Running out of the device's memory throws
  // std::bad_alloc.
  void Run(const Stage& stage, JobContext& job) const;

 private:
  std::unique_ptr<Backend> opened_;
};

// What the running job computes with: the CPU's, unless it is in WorkerDevice::Run.
const Backend& JobBackend();

// Its fp32 operations, for all but tuning and caching.
inline const Ops& ExactOps() { return JobBackend().ops().exact(); }

inline bool OnDevice() { return JobBackend().ops().on_device(); }

// As DequantizeRows, onto the job's device, which is sent the codes and not the floats.
at::Tensor DequantizeForJob(const QuantizedLayer& layer, int64_t first, int64_t count);

}  // namespace quarry
