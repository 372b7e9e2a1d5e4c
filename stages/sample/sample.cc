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
#include "stages/device.h"
#include "stages/job_weights.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// The whole model, a token at a time.
class Writer {
 public:
  explicit Writer(const JobWeights& weights)
      : product_type_(OnDevice() ? at::kFloat : JobBackend().product_type()),
        architecture_(weights.architecture()),
        embedding_(weights.Stored(architecture_.embedding())),
        norm_(architecture_, weights.loader(), architecture_.final_norm(), ExactOps()),
        head_(SamplingProduct(weights.loader()(architecture_.head()), ExactOps(), product_type_)),
        decoder_(architecture_, MainUnits(architecture_), weights.loader(), ExactOps(),
                 product_type_) {}

  void Begin(int64_t tokens) { decoder_.BeginSamples(tokens); }

  // The logits that follow each sample's next token.
  at::Tensor Read(const at::Tensor& tokens) {
    const at::Tensor x = decoder_.Forward(Embed(architecture_, embedding_, tokens.unsqueeze(1)));
    return CapLogits(architecture_, head_(norm_(x)));
  }

 private:
  at::ScalarType product_type_;
  const Architecture& architecture_;
  const StoredTensor& embedding_;
  RmsNorm norm_;
  Block::Product head_;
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

// A token for each row of `logits`.
std::vector<int64_t> DrawOnCpu(const at::Tensor& logits, std::span<std::mt19937_64> randoms) {
  std::vector<int64_t> tokens(randoms.size());
  ParallelFor(std::ssize(tokens), [&, rows = View(logits)](int64_t i) {
    tokens[i] = Draw(std::span(rows.Row(i), rows.columns), randoms[i]);
  });
  return tokens;
}

// The running sums are of integers, as a GPU adds those of floats in no fixed order.
std::vector<int64_t> DrawOnDevice(const at::Tensor& logits, std::span<std::mt19937_64> randoms) {
  constexpr double kUnit = int64_t{1} << 32;
  const at::Tensor sums =
      logits.sub(logits.amax(1, /*keepdim=*/true)).exp_().mul_(kUnit).to(at::kLong).cumsum(1);
  const at::Tensor marks = sums.slice(1, -1).cpu().clone(at::MemoryFormat::Contiguous);
  for (size_t i = 0; i < randoms.size(); ++i) {
    int64_t& mark = marks.data_ptr<int64_t>()[i];
    mark = static_cast<int64_t>(mark * std::generate_canonical<double, 53>(randoms[i]));
  }
  const at::Tensor tokens =
      sums.le(marks.to(sums.device())).sum(1).clamp_max_(logits.size(1) - 1).cpu();
  return {tokens.const_data_ptr<int64_t>(), tokens.const_data_ptr<int64_t>() + tokens.numel()};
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
      tokens = OnDevice() ? DrawOnDevice(logits, randoms) : DrawOnCpu(logits, randoms);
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
