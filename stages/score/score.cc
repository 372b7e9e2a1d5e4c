#include <algorithm>
#include <cmath>
#include <format>
#include <limits>

#include "model/cpu/kernels.h"
#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "model/ends.h"
#include "model/sizes.h"
#include "proto/eval.pb.h"
#include "quant/quantized_matrix.h"
#include "stages/forward/forward.h"
#include "stages/hidden.h"
#include "stages/job_weights.h"
#include "stages/score/runtime.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// Rows of the head at a time, so that no whole row of logits is ever held.
constexpr int64_t kVocabularyRange = 2304;

// What is needed of one token's logits, gathered a range of the vocabulary at a time.
class Prediction {
 public:
  // `logits` and `other`, the other model's, cover the tokens from `first`.
  void Add(std::span<const float> logits, const float* other, int64_t first, int64_t truth) {
    const RowKernels& kernels = GetRowKernels();
    if (const float top = kernels.largest(logits.data(), std::ssize(logits)); top > top_) {
      const double shrink = std::exp(double{top_} - top);
      sum_ *= shrink;
      gap_ *= shrink;
      top_ = top;
      best_ = first + (std::ranges::find(logits, top) - logits.begin());
    }
    float sum = 0;
    float gap = 0;
    kernels.exp_sums(logits.data(), other, top_, std::ssize(logits), &sum, &gap);
    sum_ += sum;
    gap_ += gap;
    if (truth >= first && truth < first + std::ssize(logits)) true_logit_ = logits[truth - first];
  }

  int64_t best() const { return best_; }
  double Surprise() const { return LogSum() - true_logit_; }
  // KL(this ‖ other).
  double Divergence(const Prediction& other) const {
    return gap_ / sum_ - LogSum() + other.LogSum();
  }

 private:
  double LogSum() const { return top_ + std::log(sum_); }

  float top_ = -std::numeric_limits<float>::infinity();
  int64_t best_ = 0;
  float true_logit_ = 0;
  // Σ exp(logit - top), and the same weighted by the gap to the other model's logit.
  double sum_ = 0;
  double gap_ = 0;
};

// One model's logits for some samples at a time, with a row for each token.
class Predictor {
 public:
  virtual ~Predictor() = default;
  // `tokens` are those of the samples from `first_sample` on.
  virtual void Take(int64_t first_sample, const at::Tensor& tokens) = 0;
  // For one range of the vocabulary.
  virtual at::Tensor LogitsFrom(int64_t first_token) const = 0;
};

// From what leaves the last block.
class Head final : public Predictor {
 public:
  Head(const JobWeights& weights, TensorParts hidden)
      : weights_(weights),
        architecture_(weights.architecture()),
        hidden_(std::move(hidden)),
        norm_(architecture_, weights.loader(), architecture_.final_norm()),
        quantized_(weights.Quantized(architecture_.head_layer)) {}

  void Take(int64_t first_sample, const at::Tensor& tokens) override {
    rows_ = norm_(hidden_.Load(first_sample, tokens.size(0)));
  }

  at::Tensor LogitsFrom(int64_t first_token) const override {
    const at::Tensor head =
        quantized_ ? DequantizeRows(*quantized_, first_token, kVocabularyRange)
                   : LoadRows(weights_.Stored(architecture_.head()), first_token, kVocabularyRange);
    return Logits(architecture_, rows_, head.to(at::kFloat));
  }

 private:
  const JobWeights& weights_;
  const Architecture& architecture_;
  TensorParts hidden_;
  RmsNorm norm_;
  std::optional<QuantizedLayer> quantized_;
  at::Tensor rows_;
};

// Takes one sample at a time.
class RunningGraph final : public Predictor {
 public:
  explicit RunningGraph(JobContext& job) : session_(job.AllOf("model")) {
    job.Log("running the graph in ONNX Runtime " + session_.version());
  }

  void Take(int64_t /*first_sample*/, const at::Tensor& tokens) override {
    logits_ = session_.Logits(tokens);
  }

  at::Tensor LogitsFrom(int64_t first_token) const override {
    return logits_.slice(1, first_token, first_token + kVocabularyRange);
  }

 private:
  OnnxSession session_;
  at::Tensor logits_;
};

std::unique_ptr<Predictor> OpenOutput(const JobWeights& weights, bool run_graph, JobContext& job) {
  if (!run_graph) return std::make_unique<Head>(weights, OpenParts(job, "hidden"));
  std::string why = "the worker lacked the memory";
  try {
    if (!job.frugal()) {
      auto graph = std::make_unique<RunningGraph>(job);
      job.SetMetric("ran_graph", 1);
      return graph;
    }
  } catch (const NoRuntime& error) {
    why = error.what();
  }
  job.Note("an onnx output was scored by its weights, not by running its graph: " + why);
  job.SetProvisional();
  return std::make_unique<Head>(weights, ForwardThroughAll(weights, job));
}

struct Totals {
  double tokens = 0;
  double divergence = 0;
  double agreements = 0;
  // Perplexity leaves out each sample's last position, which has no next token.
  double predicted = 0;
  double source_surprise = 0;
  double surprise = 0;
};

void ScoreSlice(const Predictor& source, const Predictor& output, const at::Tensor& tokens,
                int64_t vocabulary, Totals& totals) {
  const int64_t rows = tokens.numel();
  const int64_t length = tokens.size(1);
  const int32_t* ids = tokens.const_data_ptr<int32_t>();
  const auto next_token = [&](int64_t row) { return (row + 1) % length == 0 ? -1 : ids[row + 1]; };
  std::vector<Prediction> expected(rows);
  std::vector<Prediction> found(rows);
  for (int64_t first = 0; first < vocabulary; first += kVocabularyRange) {
    const at::Tensor source_logits = source.LogitsFrom(first);
    const at::Tensor logits = output.LogitsFrom(first);
    ParallelRows(rows, logits.size(1), [&, a = View(source_logits), b = View(logits)](int64_t i) {
      expected[i].Add(std::span(a.Row(i), a.columns), b.Row(i), first, next_token(i));
      found[i].Add(std::span(b.Row(i), b.columns), a.Row(i), first, next_token(i));
    });
  }
  for (int64_t i = 0; i < rows; ++i) {
    ++totals.tokens;
    totals.divergence += expected[i].Divergence(found[i]);
    totals.agreements += expected[i].best() == found[i].best() ? 1 : 0;
    if (next_token(i) < 0) continue;
    ++totals.predicted;
    totals.source_surprise += expected[i].Surprise();
    totals.surprise += found[i].Surprise();
  }
}

}  // namespace

void RunScore(JobContext& job) {
  const auto task = job.Settings<proto::ScoreTask>();
  const JobWeights source_weights(task.source(), job);
  Head source(source_weights, OpenParts(job, "source_hidden"));
  if (!task.has_output()) {
    const at::Tensor passage = OpenParts(job, "tokens", kTokensFile).Load(0, 1);
    Totals totals;
    source.Take(0, passage);
    ScoreSlice(source, source, passage, source_weights.architecture().vocabulary, totals);
    const double perplexity = std::exp(totals.surprise / totals.predicted);
    job.Log(std::format("perplexity {:.4f} on {} tokens", perplexity, passage.numel()));
    job.SetMetric("passage_perplexity", perplexity);
    return;
  }
  const JobWeights output_weights(task.output(), job);
  const std::unique_ptr<Predictor> output = OpenOutput(output_weights, task.run_graph(), job);
  const TensorParts tokens = OpenParts(job, "tokens", kTokensFile);
  const int64_t samples = tokens.shape()[0];
  const int64_t slice = task.run_graph() ? 1 : SliceSamples(tokens.shape()[1]);
  Totals totals;
  for (int64_t first = 0; first < samples; first += slice) {
    job.ReportProgress(static_cast<double>(first) / samples, std::nullopt);
    const at::Tensor own = tokens.Load(first, slice);
    source.Take(first, own);
    output->Take(first, own);
    ScoreSlice(source, *output, own, source_weights.architecture().vocabulary, totals);
  }
  job.SetMetric("perplexity", std::exp(totals.surprise / totals.predicted));
  job.SetMetric("source_perplexity", std::exp(totals.source_surprise / totals.predicted));
  job.SetMetric("kl", totals.divergence / totals.tokens);
  job.SetMetric("top1", totals.agreements / totals.tokens);
}

}  // namespace quarry
