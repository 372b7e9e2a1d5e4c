#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <random>

#include "model/cpu/kernels.h"
#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "model/decoder.h"
#include "model/ends.h"
#include "model/sizes.h"
#include "model/tensor_io.h"
#include "stages/job_weights.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// The whole model, a token at a time.
class Writer {
 public:
  explicit Writer(const JobWeights& weights)
      : architecture_(weights.architecture()),
        embedding_(weights.Stored(architecture_.embedding())),
        norm_(architecture_, weights.loader(), architecture_.final_norm()),
        head_(weights.loader()(architecture_.head()).to(WeightType(FastProductType()))),
        decoder_(architecture_, MainUnits(architecture_), weights.loader(), CpuOps(),
                 FastProductType()) {}

  void Begin(int64_t tokens) { decoder_.BeginSamples(tokens); }

  // The logits that follow each sample's next token.
  at::Tensor Read(const at::Tensor& tokens) {
    const at::Tensor x = decoder_.Forward(Embed(architecture_, embedding_, tokens.unsqueeze(1)));
    return Logits(architecture_, norm_(x), head_);
  }

 private:
  const Architecture& architecture_;
  const StoredTensor& embedding_;
  RmsNorm norm_;
  at::Tensor head_;
  Decoder decoder_;
};

// At temperature 1: the model's own distribution is the one that it should keep.
int64_t Draw(std::span<float> logits, std::mt19937_64& random) {
  const float total = GetRowKernels().softmax(logits.data(), 1, std::ssize(logits));
  double left = total * std::generate_canonical<double, 53>(random);
  for (size_t token = 0; token < logits.size(); ++token) {
    left -= logits[token];
    if (left < 0) return static_cast<int64_t>(token);
  }
  return std::ranges::max_element(logits) - logits.begin();
}

}  // namespace

void RunSample(JobContext& job) {
  const auto task = job.Settings<proto::SampleTask>();
  const JobWeights weights(task.weights(), job);
  const int64_t samples = task.samples();
  const int64_t length = task.tokens();
  const int64_t batch = SamplingBatch(weights.architecture(), length);
  const at::Tensor text = at::empty({samples, length}, at::kInt);
  int64_t first = 0;
  if (const auto saved = job.saved_state()) {
    const at::Tensor written = LoadTensor(OpenTensorFile(*saved));
    first = written.size(0);
    text.narrow(0, 0, first).copy_(written);
  }

  Writer writer(weights);
  while (first < samples) {
    const int64_t count = std::min(batch, samples - first);
    std::vector<std::mt19937_64> randoms;
    for (int64_t sample = first; sample < first + count; ++sample) {
      std::seed_seq seed{task.seed() & 0xFFFFFFFF, task.seed() >> 32, uint64_t{task.stream()},
                         static_cast<uint64_t>(task.first_sample() + sample)};
      randoms.emplace_back(seed);
    }
    std::vector<int64_t> tokens(count, task.first_token());
    writer.Begin(length);
    for (int64_t position = 0;; ++position) {
      text.narrow(0, first, count).select(1, position).copy_(at::tensor(tokens));
      if (position + 1 == length) break;
      const at::Tensor logits = writer.Read(at::tensor(tokens));
      ParallelFor(count, [&, rows = View(logits)](int64_t i) {
        tokens[i] = Draw(std::span(rows.Row(i), rows.columns), randoms[i]);
      });
      job.ReportProgress(static_cast<double>(first * length + count * position) / text.numel(),
                         std::nullopt);
    }
    first += count;
    job.SaveStateIfDue(
        [&](const fs::path& path) { SaveTensors(path, {{"tokens", text.narrow(0, 0, first)}}); });
  }
  SaveTensors(job.Output(kTokensFile), {{"tokens", text}});
}

}  // namespace quarry
