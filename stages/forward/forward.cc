#include "base/error.h"
#include "model/cpu/matmul.h"
#include "model/tensor_io.h"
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
  const auto embed = [&](const at::Tensor& tokens) {
    const at::Tensor ids = tokens.to(at::kLong);
    return GatherRows(weights.Stored(architecture.embedding),
                      std::span(ids.const_data_ptr<int64_t>(), ids.numel()));
  };

  const StoredTensor input =
      OpenTensorFile(block ? job.Input("hidden", kHiddenFile) : job.Input("tokens", kTokensFile));
  const int64_t samples = input.type.shape[0];
  const int64_t tokens = input.type.shape[1];
  const TensorFile output(job.Output(kHiddenFile), "hidden", stored_type,
                          {samples, tokens, architecture.width});
  for (int64_t first = 0; first < samples; first += SliceSamples(tokens)) {
    job.ReportProgress(static_cast<double>(first) / samples, std::nullopt);
    const at::Tensor slice = LoadRows(input, first, SliceSamples(tokens));
    const at::Tensor result = block ? block->Forward(slice) : embed(slice);
    if (!std::isfinite(result.sum(at::kFloat).item<float>())) {
      throw InputError("the activations of block {} overflow; check the model's weights and config",
                       task.block());
    }
    output.WriteRows(first, result);
  }
}

}  // namespace

void RunCacheInputs(JobContext& job) { Forward(job, FastProductType(), at::kBFloat16); }

void RunEval(JobContext& job) { Forward(job, at::kFloat, at::kFloat); }

}  // namespace quarry
