#include "coordinator/report.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace quarry {
namespace {

using Json = nlohmann::ordered_json;
using proto::RunStatus;

std::map<std::string, double> SortedScores(const proto::FinishedOutput& output) {
  return {output.scores().begin(), output.scores().end()};
}

// Nothing unless `name` is "tasks/TASK/SCORE".
std::optional<std::string> TaskOf(const std::string& name) {
  constexpr std::string_view kPrefix = "tasks/";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  return name.substr(kPrefix.size(), name.rfind('/') - kPrefix.size());
}

Json Scores(const proto::FinishedOutput& output) {
  if (output.scores().empty()) return {};
  Json json;
  for (const auto& [name, value] : SortedScores(output)) {
    if (const auto task = TaskOf(name)) {
      json["tasks"][*task][name.substr(name.rfind('/') + 1)] = value;
    } else if (name != "ran_graph") {
      json[name] = value;
    }
  }
  json["scored"] = output.scores().contains("ran_graph") ? "graph" : "weights";
  return json;
}

}  // namespace

std::string StateName(const RunStatus& status) {
  return Lower(RunStatus::State_Name(status.state()));
}

uint64_t OutputBytes(const proto::FinishedOutput& output) {
  uint64_t bytes = 0;
  for (const auto& [name, blob] : output.files()) bytes += blob.size();
  return bytes;
}

std::string ScoreText(double value, std::optional<double> error, bool is_share) {
  std::string text = is_share ? std::format("{:.1f}", 100 * value) : std::format("{:.4g}", value);
  if (error && std::isfinite(*error))
    text += is_share ? std::format(" ± {:.1f}", 100 * *error) : std::format(" ± {:.2g}", *error);
  return is_share ? text + " %" : text;
}

std::vector<ScoreLine> ScoreLines(const proto::FinishedOutput& output) {
  const std::map<std::string, double> scores = SortedScores(output);
  const auto word = [&](const std::string& name, bool is_share) -> std::string {
    if (!scores.contains(name)) return "";
    const auto error = scores.find(name + "_stderr");
    return ScoreText(scores.at(name),
                     error == scores.end() ? std::nullopt : std::optional(error->second), is_share);
  };
  std::vector<ScoreLine> lines;
  const auto add = [&](const std::string& measure, const std::string& stem, const char* name,
                       bool is_share) {
    if (!scores.contains(stem + name)) return;
    lines.push_back(
        {measure, word(stem + name, is_share), word(stem + "source_" + name, is_share)});
  };
  add("Perplexity", "", "perplexity", false);
  add("KL, mean", "", "kl", false);
  add("KL, 99th percentile", "", "kl_p99", false);
  add("Top-1 agreement", "", "top1", true);
  add("Drafts accepted", "", "draft_acceptance", true);
  for (const auto& [name, value] : scores) {
    const auto task = TaskOf(name);
    if (!task || !name.ends_with("/accuracy")) continue;
    const std::string stem = "tasks/" + *task + "/";
    add(*task + ", accuracy", stem, "accuracy", true);
    add(*task + ", normalized accuracy", stem, "accuracy_norm", true);
    add(*task + ", answers flipped", stem, "flips", true);
  }
  return lines;
}

nlohmann::ordered_json BudgetJson(const proto::Budget& budget) {
  Json choices = Json::array();
  for (const proto::Choice& choice : budget.choices()) {
    Json& entry = choices.emplace_back(Json{{"layers", choice.layers()},
                                            {"block", choice.block()},
                                            {"part", choice.part()},
                                            {"weights", choice.weights()},
                                            {"scheme", choice.scheme()}});
    for (int i = 0; i < choice.expected_kl_size(); ++i)
      entry["expected_kl"][budget.schemes(i)] = choice.expected_kl(i);
  }
  return {{"target", budget.target_bytes() > 0 ? Json{{"size", budget.target_bytes()}}
                                               : Json{{"bits", budget.target_bits()}}},
          {"bits", budget.bits()},
          {"measured", budget.measured()},
          {"schemes", std::vector(budget.schemes().begin(), budget.schemes().end())},
          {"choices", choices}};
}

nlohmann::ordered_json Report(const RunStatus& status) {
  const uint32_t cached = std::max<int64_t>(
      0, int64_t{status.total_jobs()} - status.executed_jobs() - status.remaining_jobs());
  Json report = {
      {"run", status.id()},
      {"model", status.model()},
      {"state", StateName(status)},
      {"jobs",
       {{"total", status.total_jobs()}, {"executed", status.executed_jobs()}, {"cached", cached}}},
      {"outputs", Json::array()}};
  report["notes"] = std::vector<std::string>(status.notes().begin(), status.notes().end());
  if (status.state() != RunStatus::DONE) report["jobs"]["remaining"] = status.remaining_jobs();
  if (!status.error().empty()) report["error"] = status.error();
  if (status.has_seconds_left()) report["seconds_left"] = std::round(status.seconds_left());
  for (const proto::RunningJob& job : status.running()) {
    report["running"].push_back({{"job", job.label()},
                                 {"worker", job.worker()},
                                 {"fraction", job.fraction()},
                                 {"loss", job.has_loss() ? Json(job.loss()) : Json()}});
  }
  for (const std::string& why : status.waiting()) report["waiting"].push_back(why);
  for (const proto::ParkedJob& job : status.parked()) {
    report["parked"].push_back(
        {{"job", job.label()},
         {"history", std::vector(job.history().begin(), job.history().end())}});
  }
  for (const proto::FinishedOutput& output : status.outputs()) {
    report["outputs"].push_back({{"name", output.name()},
                                 {"format", output.format()},
                                 {"bytes", OutputBytes(output)},
                                 {"eval", Scores(output)}});
    Json& entry = report["outputs"].back();
    for (const std::string& failure : output.failed_gates())
      entry["failed_gates"].push_back(failure);
    if (!output.published().empty()) entry["published"] = output.published();
    if (output.has_budget()) entry["budget"] = BudgetJson(output.budget());
  }
  return report;
}

std::string ReportJson(const RunStatus& status) { return Report(status).dump(2) + '\n'; }

}  // namespace quarry
