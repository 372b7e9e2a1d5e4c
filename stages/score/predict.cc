// The stages that need one model's logits alone.

#include <algorithm>
#include <cmath>
#include <format>

#include "proto/eval.pb.h"
#include "stages/questions/forest.h"
#include "stages/score/files.h"
#include "stages/score/head.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// For each choice. Only the rows that predict its tokens get logits.
std::vector<double> LogLikelihoods(const Forest& forest, Head& head, Monitor& monitor) {
  const std::vector<Forest::Target>& targets = forest.targets;
  std::vector<double> sums(forest.characters.size());
  for (size_t next = 0; next < targets.size();) {
    monitor.ReportProgress(static_cast<double>(next) / targets.size(), std::nullopt);
    const size_t start = next;
    std::vector<int64_t> rows;
    std::vector<WantedLogit> wanted;
    while (next < targets.size() && std::ssize(rows) < head.capacity()) {
      rows.push_back(targets[next].row);
      for (; next < targets.size() && targets[next].row == rows.back(); ++next) {
        wanted.push_back({std::ssize(rows) - 1, targets[next].token});
      }
    }
    head.Take(rows);
    const std::vector<Prediction> predictions = head.Predict(wanted);
    for (size_t i = 0; i < wanted.size(); ++i) {
      sums[targets[start + i].choice] -= predictions[wanted[i].position].Surprise(wanted[i].value);
    }
  }
  return sums;
}

// The first of the largest.
int32_t Best(std::span<const double> values) {
  return static_cast<int32_t>(std::ranges::max_element(values) - values.begin());
}

}  // namespace

void RunAnswer(JobContext& job) {
  const auto task = job.Settings<proto::AnswerTask>();
  const JobWeights weights(task.weights(), job);
  const Forest forest = ReadForest(job, task.part());
  Head head(weights, OpenTensorFile(job.Input("hidden", kHiddenFile)),
            weights.architecture().final_norm());
  const std::vector<double> likelihoods = LogLikelihoods(forest, head, job);
  if (task.passage()) {
    const double perplexity = std::exp(-likelihoods.front() / forest.targets.size());
    job.Log(std::format("perplexity {:.4f} on {} tokens", perplexity, forest.targets.size()));
    job.SetMetric("passage_perplexity", perplexity);
    return;
  }

  std::vector<double> by_character = likelihoods;
  for (size_t i = 0; i < likelihoods.size(); ++i) by_character[i] /= forest.characters[i];
  std::vector<Answer> answers;
  size_t first = 0;
  for (const auto [choices, right] : forest.questions) {
    answers.push_back({right, Best(std::span(likelihoods).subspan(first, choices)),
                       Best(std::span(by_character).subspan(first, choices))});
    first += choices;
  }
  WriteSafetensors(job.Output(kAnswersFile), {{"answers", Records(answers)}});
}

void RunDraft(JobContext& job) {
  const JobWeights weights(job.Settings<proto::DraftTask>().weights(), job);
  const StoredTensor hidden = OpenTensorFile(job.Input("hidden", kHiddenFile));
  const int64_t positions = hidden.type.shape[0] * hidden.type.shape[1];
  Head head(weights, hidden, kMtpFinalNorm);
  std::vector<int32_t> drafts;
  for (int64_t first = 0; first < positions; first += head.capacity()) {
    job.ReportProgress(static_cast<double>(first) / positions, std::nullopt);
    head.Take(first, head.capacity());
    for (const Prediction& prediction : head.Predict()) drafts.push_back(prediction.best());
  }
  WriteSafetensors(job.Output(kDraftsFile), {{"drafts", Records(drafts)}});
}

}  // namespace quarry
