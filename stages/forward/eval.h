#pragma once

#include "proto/eval.pb.h"
#include "stages/job_weights.h"

namespace quarry {

// x * weightᵀ for fp32 operands on the job's device, as eval takes it for this model.
at::Tensor EvalProduct(const Architecture& architecture, const at::Tensor& x,
                       const at::Tensor& weight);

// [samples, tokens]: the portion's windows of the job's input "tokens".
at::Tensor LoadWindows(const JobContext& job, const proto::Portion& portion);

// Does what the stage "eval" does, into the file `path`. It holds one unit at a time.
StoredTensor Evaluate(const proto::EvalTask& task, const JobWeights& weights, JobContext& job,
                      const fs::path& path);

}  // namespace quarry
