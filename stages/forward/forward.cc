#include "stages/forward/forward.h"

#include "model/cpu/matmul.h"
#include "model/ends.h"
#include "model/mixture.h"
#include "model/sizes.h"
#include "quant/phase.h"
#include "quant/stored_states.h"
#include "stages/hidden.h"
#include "stages/job_weights.h"
#include "stages/messages.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// Gives the result for some of the job's samples.
using Step = std::function<at::Tensor(int64_t first, int64_t count)>;

Step UnitStep(const JobWeights& weights, const Unit& unit, const TensorParts& hidden,
              at::ScalarType product_type, bool as_stored) {
  const Architecture& a = weights.architecture();
  if (unit.span == Unit::kExperts) {
    return [hidden, mixture = Mixture(a, unit.block, weights.loader(), CpuOps(), product_type)](
               int64_t first, int64_t count) mutable {
      return mixture.Forward(hidden.Load(first, count));
    };
  }
  return [=, block = Block(a, unit, weights.loader(), CpuOps(), product_type)](int64_t first,
                                                                               int64_t count) {
    const at::Tensor x = hidden.Load(first, count);
    if (!as_stored) return block.Forward(x);
    return AdvanceAsStored(block, block.Begin(x), 0, block.set_count()).residual;
  };
}

Step TokenStep(const JobWeights& weights, const proto::ForwardTask& task, const TensorParts& tokens,
               const JobContext& job) {
  const Architecture& a = weights.architecture();
  const StoredTensor& embedding = weights.Stored(a.embedding());
  const auto ids = [tokens, start = task.first_sample()](int64_t first, int64_t count) {
    return tokens.Load(start + first, count);
  };
  if (!task.mtp_input()) {
    return [=](int64_t first, int64_t count) { return Embed(a, embedding, ids(first, count)); };
  }
  return [ids, hidden = OpenParts(job, "hidden"), join = MtpInput(a, embedding, weights.loader())](
             int64_t first, int64_t count) {
    return join(ids(first, count), hidden.Load(first, count));
  };
}

// `shape` is [samples, tokens].
void WriteResult(const Step& step, const Architecture& a, const Unit& unit,
                 std::array<int64_t, 2> shape, at::ScalarType type, const fs::path& path,
                 Monitor& monitor) {
  const auto [samples, tokens] = shape;
  const int64_t slice = ForwardSamples(unit, tokens);
  HiddenWriter output(UnitName(a, unit), type);
  output.AddPart(path, {samples, tokens, a.width});
  for (int64_t first = 0; first < samples; first += slice) {
    monitor.ReportProgress(static_cast<double>(first) / samples, std::nullopt);
    output.Write(first, step(first, std::min(slice, samples - first)));
  }
}

void Forward(JobContext& job, at::ScalarType product_type, at::ScalarType stored_type) {
  const auto task = job.Settings<proto::ForwardTask>();
  const JobWeights weights(task.weights(), job);
  const Unit unit = FromMessage(task.unit());
  const TensorParts input =
      task.has_unit() ? OpenParts(job, "hidden") : OpenParts(job, "tokens", kTokensFile);
  // The tune job may have made this result on its way, and both must give the same bytes.
  const bool as_stored = !job.Parts("quantized", kQuantizedFile).empty();
  const Step step = task.has_unit() ? UnitStep(weights, unit, input, product_type, as_stored)
                                    : TokenStep(weights, task, input, job);

  const int64_t samples = task.has_unit() ? input.shape()[0] : task.samples();
  WriteResult(step, weights.architecture(), unit, {samples, input.shape()[1]}, stored_type,
              job.Output(kHiddenFile), job);
}

}  // namespace

TensorParts ForwardThroughAll(const JobWeights& weights, JobContext& job) {
  const Architecture& a = weights.architecture();
  const TensorParts tokens = OpenParts(job, "tokens", kTokensFile);
  const auto advance = [&](const Step& step, const Unit& unit) {
    const double share = 1.0 / a.blocks;
    Phase phase(job, unit.block * share, (unit.block + 1) * share, {});
    WriteResult(step, a, unit, {tokens.shape()[0], tokens.shape()[1]}, at::kFloat,
                job.scratch() / "next", phase);
    fs::rename(job.scratch() / "next", job.scratch() / "hidden");
    return TensorParts({OpenTensorFile(job.scratch() / "hidden")});
  };
  TensorParts hidden = advance(TokenStep(weights, {}, tokens, job), {});
  for (const Unit& unit : MainUnits(a)) {
    hidden = advance(UnitStep(weights, unit, hidden, at::kFloat, /*as_stored=*/false), unit);
  }
  return hidden;
}

void RunCacheInputs(JobContext& job) { Forward(job, FastProductType(), kStoredType); }

void RunEval(JobContext& job) { Forward(job, at::kFloat, at::kFloat); }

}  // namespace quarry
