#include "model/cpu/matmul.h"
#include "quant/stored_states.h"
#include "stages/hidden.h"
#include "stages/job_weights.h"
#include "stages/stages.h"

namespace quarry {
namespace {

void Forward(JobContext& job, at::ScalarType product_type, at::ScalarType stored_type) {
  const auto task = job.Settings<proto::ForwardTask>();
  const JobWeights weights(task.weights(), job);
  const Architecture& architecture = weights.architecture();
  std::optional<Block> block;
  if (task.has_block()) {
    block.emplace(architecture, task.block(), weights.loader(), CpuOps(), product_type);
  }
  const auto step = [&](const at::Tensor& x) {
    if (!block) {
      const at::Tensor ids = x.to(at::kLong);
      return GatherRows(weights.Stored(architecture.embedding),
                        std::span(ids.const_data_ptr<int64_t>(), ids.numel()));
    }
    if (!job.inputs().contains("quantized")) return block->Forward(x);
    // The tune job may have made this result on its way, and both must give the same bytes.
    return AdvanceAsStored(*block, block->Begin(x), 0, block->set_count()).residual;
  };

  const TensorParts input =
      block ? OpenParts(job, "hidden") : OpenParts(job, "tokens", kTokensFile);
  const int64_t samples = block ? input.shape()[0] : task.samples();
  const int64_t tokens = input.shape()[1];
  const int64_t slice = SliceSamples(tokens);
  HiddenWriter output(task.block(), stored_type);
  output.AddPart(job.Output(kHiddenFile), {samples, tokens, architecture.width});
  for (int64_t first = 0; first < samples; first += slice) {
    job.ReportProgress(static_cast<double>(first) / samples, std::nullopt);
    output.Write(first,
                 step(input.Load(task.first_sample() + first, std::min(slice, samples - first))));
  }
}

}  // namespace

void RunCacheInputs(JobContext& job) { Forward(job, FastProductType(), kStoredType); }

void RunEval(JobContext& job) { Forward(job, at::kFloat, at::kFloat); }

}  // namespace quarry
