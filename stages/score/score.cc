#include <algorithm>

#include "base/error.h"
#include "model/sizes.h"
#include "stages/device.h"
#include "stages/forward/eval.h"
#include "stages/messages.h"
#include "stages/score/files.h"
#include "stages/score/head.h"
#include "stages/score/runtime.h"
#include "stages/stages.h"

namespace quarry {
namespace {

class RunningGraph final : public Predictor {
 public:
  RunningGraph(JobContext& job, at::Tensor windows, int64_t vocabulary, int64_t head_width)
      : session_(job.AllOf("model"), head_width),
        windows_(std::move(windows)),
        buffer_(windows_.new_empty({std::max<int64_t>(1, kGraphLogits / vocabulary), vocabulary},
                                   at::kFloat)) {
    job.Log("running the graph in ONNX Runtime " + session_.version());
  }

  int64_t capacity() const override { return buffer_.size(0); }

  // The positions lie in one window.
  void Take(int64_t first, int64_t count) override {
    const int64_t position = first % windows_.size(1);
    if (position == 0) session_.Read(windows_[first / windows_.size(1)]);
    logits_ = buffer_.narrow(0, 0, count);
    session_.Logits(position, logits_);
  }

  at::Tensor LogitsFrom(int64_t first_token) const override {
    return logits_.slice(1, first_token, first_token + kVocabularyRange).to(ExactOps().device());
  }

 private:
  OnnxSession session_;
  at::Tensor windows_;
  // Blocks of this size that came and went would leave holes in the heap.
  at::Tensor buffer_;
  at::Tensor logits_;
};

// Null, with a note, if this worker cannot run it.
std::unique_ptr<Predictor> OpenGraph(JobContext& job, const at::Tensor& windows,
                                     const Architecture& a) {
  std::string why = "the worker lacked the memory";
  try {
    if (!job.frugal())
      return std::make_unique<RunningGraph>(job, windows, a.vocabulary, a.head_width);
  } catch (const NoRuntime& error) {
    why = error.what();
  }
  job.Note("an onnx output was scored by its weights, not by running its graph: " + why);
  job.SetProvisional();
  return nullptr;
}

StoredTensor LastHidden(const proto::ScoreTask& task, const JobWeights& weights, JobContext& job) {
  if (!task.run_graph()) return OpenTensorFile(job.Input("hidden", kHiddenFile));
  if (weights.empty())
    throw InputError(
        "a graph that another tool wrote can be scored only by running it, but this worker lacks "
        "ONNX Runtime or the memory");
  proto::EvalTask whole;
  *whole.mutable_portion() = task.portion();
  for (const Unit& unit : MainUnits(weights.architecture())) *whole.add_units() = ToMessage(unit);
  return Evaluate(whole, weights, job, job.scratch() / "hidden");
}

// For the positions that both have taken. `next` has the token after each.
void Compare(const Predictor& source, const Predictor& output, const int32_t* next,
             int64_t vocabulary, std::span<TokenScore> scores) {
  std::vector<Prediction> expected(scores.size());
  std::vector<Prediction> found(scores.size());
  std::vector<WantedLogit> expected_next(scores.size());
  for (int64_t i = 0; i < std::ssize(scores); ++i) expected_next[i] = {i, next[i]};
  std::vector<WantedLogit> found_next = expected_next;
  for (int64_t first = 0; first < vocabulary; first += kVocabularyRange) {
    const at::Tensor source_logits = source.LogitsFrom(first);
    const at::Tensor logits = output.LogitsFrom(first);
    Prediction::AddRange(source_logits, logits, first, expected);
    Prediction::AddRange(logits, source_logits, first, found);
    PickLogits(source_logits, first, expected_next);
    PickLogits(logits, first, found_next);
  }
  for (size_t i = 0; i < scores.size(); ++i) {
    const Prediction& ours = found[i];
    const Prediction& theirs = expected[i];
    scores[i] = {.divergence = static_cast<float>(theirs.Divergence(ours)),
                 .surprise = static_cast<float>(ours.Surprise(found_next[i].value)),
                 .source_surprise = static_cast<float>(theirs.Surprise(expected_next[i].value)),
                 .best = ours.best(),
                 .source_best = theirs.best()};
  }
}

}  // namespace

void RunScore(JobContext& job) {
  const auto task = job.Settings<proto::ScoreTask>();
  const JobWeights source_weights(task.source(), job);
  const JobWeights output_weights(task.output(), job);
  const Architecture& a = source_weights.architecture();
  const at::Tensor windows = LoadWindows(job, task.portion());

  Head source(source_weights, OpenTensorFile(job.Input("source_hidden", kHiddenFile)),
              a.final_norm());
  std::unique_ptr<Predictor> output = task.run_graph() ? OpenGraph(job, windows, a) : nullptr;
  const bool runs_graph = output != nullptr;
  if (!runs_graph) {
    output = std::make_unique<Head>(output_weights, LastHidden(task, output_weights, job),
                                    a.final_norm());
  }

  const at::Tensor next = windows.roll(-1, 1);
  const int64_t stretch = runs_graph ? windows.size(1) : windows.numel();
  std::vector<TokenScore> scores(windows.numel());
  for (int64_t first = 0; first < windows.numel();) {
    job.ReportProgress(static_cast<double>(first) / windows.numel(), std::nullopt);
    const int64_t count =
        std::min({source.capacity(), output->capacity(), stretch - first % stretch});
    source.Take(first, count);
    output->Take(first, count);
    Compare(source, *output, next.const_data_ptr<int32_t>() + first, a.vocabulary,
            std::span(scores).subspan(first, count));
    first += count;
  }
  const std::vector<ScoreRun> run = {{static_cast<int32_t>(windows.size(1)), runs_graph ? 1 : 0}};
  WriteSafetensors(job.Output(kScoresFile), {{"scores", Records(scores)}, {"run", Records(run)}});
}

}  // namespace quarry
