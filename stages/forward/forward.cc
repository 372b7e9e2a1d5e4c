#include "model/ends.h"
#include "model/mixture.h"
#include "model/sizes.h"
#include "quant/stored_states.h"
#include "stages/device.h"
#include "stages/hidden.h"
#include "stages/job_weights.h"
#include "stages/messages.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// Gives the result for some of the job's samples.
using Step = std::function<at::Tensor(int64_t first, int64_t count)>;

Step UnitStep(const JobWeights& weights, const Unit& unit, const TensorParts& hidden,
              bool as_stored) {
  const Ops& ops = JobBackend().ops();
  const at::ScalarType product_type = JobBackend().product_type();
  const Architecture& a = weights.architecture();
  if (unit.span == Unit::kExperts) {
    return [hidden, mixture = Mixture(a, unit.block, weights.loader(), ops, product_type)](
               int64_t first, int64_t count) mutable {
      return mixture.Forward(hidden.Load(first, count));
    };
  }
  return [=, block = Block(a, unit, weights.loader(), ops, product_type)](int64_t first,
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
  return
      [ids, hidden = OpenParts(job, "hidden"),
       join = MtpInput(a, embedding, weights.loader(), ExactOps())](int64_t first, int64_t count) {
        return join(ids(first, count), hidden.Load(first, count));
      };
}

}  // namespace

void RunCacheInputs(JobContext& job) {
  const auto task = job.Settings<proto::ForwardTask>();
  const JobWeights weights(task.weights(), job);
  const Unit unit = FromMessage(task.unit());
  const TensorParts input =
      task.has_unit() ? OpenParts(job, "hidden") : OpenParts(job, "tokens", kTokensFile);
  // The tune job may have made this result on its way, and both must give the same bytes.
  const bool as_stored = !job.Parts("quantized", kQuantizedFile).empty();
  const Step step = task.has_unit()
                        ? UnitStep(weights, unit, Streamed(input, JobBackend().ops()), as_stored)
                        : TokenStep(weights, task, input, job);

  const int64_t samples = task.has_unit() ? input.shape()[0] : task.samples();
  const int64_t tokens = input.shape()[1];
  const int64_t slice = ForwardSamples(unit, tokens, OnDevice());
  const Architecture& a = weights.architecture();
  HiddenWriter output(UnitName(a, unit), kStoredType);
  output.AddPart(job.Output(kHiddenFile), {samples, tokens, a.width});
  for (int64_t first = 0; first < samples; first += slice) {
    job.ReportProgress(static_cast<double>(first) / samples, std::nullopt);
    output.Write(first, step(first, std::min(slice, samples - first)));
  }
}

}  // namespace quarry
