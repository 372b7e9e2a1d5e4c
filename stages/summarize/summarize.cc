#include <algorithm>
#include <cmath>
#include <format>

#include "proto/eval.pb.h"
#include "stages/score/files.h"
#include "stages/stages.h"
#include "stages/summarize/statistics.h"

namespace quarry {
namespace {

template <typename Record>
std::vector<Record> ReadAll(const JobContext& job, const std::string& input, const char* file,
                            const char* name) {
  std::vector<Record> all;
  for (const fs::path& path : job.Parts(input, file)) {
    std::ranges::copy(ReadRecords<Record>(path, name), std::back_inserter(all));
  }
  return all;
}

void Report(JobContext& job, const std::string& name, const Estimate& estimate) {
  job.SetMetric(name, estimate.value);
  job.SetMetric(name + "_stderr", estimate.error);
}

// `value(i)` for the first `taken` of each `run` numbers below `size`.
template <typename Value>
std::vector<float> Collect(size_t size, size_t run, size_t taken, const Value& value) {
  std::vector<float> values;
  for (size_t i = 0; i < size; ++i) {
    if (i % run < taken) values.push_back(static_cast<float>(value(i)));
  }
  return values;
}

void SummarizeText(JobContext& job, int64_t tokens) {
  const auto scores = ReadAll<TokenScore>(job, "scores", kScoresFile, "scores");
  const auto mean = [&](int64_t positions, const auto& value) {
    return Mean(Collect(scores.size(), tokens, positions, value), positions);
  };
  const auto divergence = [&](size_t i) { return scores[i].divergence; };
  Report(job, "kl", mean(tokens, divergence));
  Report(job, "kl_p99", Quantile(Collect(scores.size(), 1, 1, divergence), tokens, 0.99));
  Report(job, "top1",
         mean(tokens, [&](size_t i) { return scores[i].best == scores[i].source_best; }));

  // A window's last position has no next token.
  const auto report_model = [&](const std::string& prefix, float TokenScore::* surprise,
                                int32_t TokenScore::* best) {
    const auto [nats, error] = mean(tokens - 1, [&](size_t i) { return scores[i].*surprise; });
    Report(job, prefix + "perplexity", {std::exp(nats), std::exp(nats) * error});
    const auto drafts = ReadAll<int32_t>(job, prefix + "drafts", kDraftsFile, "drafts");
    if (drafts.empty()) return;
    Report(job, prefix + "draft_acceptance",
           mean(tokens - 1, [&](size_t i) { return drafts[i] == scores[i + 1].*best; }));
  };
  report_model("", &TokenScore::surprise, &TokenScore::best);
  report_model("source_", &TokenScore::source_surprise, &TokenScore::source_best);
}

void SummarizeTask(JobContext& job, int index, const std::string& name) {
  const auto read = [&](const char* input) {
    return ReadAll<Answer>(job, std::format("{}/{}", input, index), kAnswersFile, "answers");
  };
  const std::vector<Answer> own = read("answers");
  const std::vector<Answer> source = read("source_answers");
  const auto report = [&](const char* score, const auto& holds) {
    Report(job, std::format("tasks/{}/{}", name, score), Mean(Collect(own.size(), 1, 1, holds), 1));
  };
  report("accuracy", [&](size_t i) { return own[i].likeliest == own[i].right; });
  report("accuracy_norm", [&](size_t i) { return own[i].likeliest_by_character == own[i].right; });
  report("source_accuracy", [&](size_t i) { return source[i].likeliest == own[i].right; });
  report("source_accuracy_norm",
         [&](size_t i) { return source[i].likeliest_by_character == own[i].right; });
  report("flips", [&](size_t i) { return own[i].likeliest != source[i].likeliest; });
  job.SetMetric(std::format("tasks/{}/questions", name), static_cast<double>(own.size()));
}

}  // namespace

void RunSummarize(JobContext& job) {
  const auto task = job.Settings<proto::SummarizeTask>();
  const auto runs = ReadAll<ScoreRun>(job, "scores", kScoresFile, "run");
  if (std::ranges::count(runs, 0, &ScoreRun::ran_graph) == 0) {
    job.SetMetric("ran_graph", 1);
  } else if (task.run_graph()) {
    job.SetProvisional();
  }
  SummarizeText(job, runs.front().window_tokens);
  for (int i = 0; i < task.tasks_size(); ++i) SummarizeTask(job, i, task.tasks(i));
}

}  // namespace quarry
