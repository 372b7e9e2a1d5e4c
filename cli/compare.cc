// `quarry eval` and `quarry compare`.

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/session.h"
#include "cli/table.h"
#include "cli/upload.h"
#include "cli/worker_pool.h"
#include "coordinator/report.h"
#include "recipe/recipe.h"

namespace quarry {
namespace {

using Json = nlohmann::ordered_json;

proto::RunStatus Score(const std::vector<std::string>& folders, const Arguments& arguments) {
  proto::SubmitRequest request;
  request.set_id(NewRunId());
  *request.mutable_recipe() = EvalRecipe(arguments.source, folders, arguments.settings);
  proto::RunStatus status;
  WithCoordinator(arguments, [&](Client& client, Coordinator* own) {
    UploadFiles(client, request);
    client.Submit(request);
    status = FollowAnywhere(client, own, request.id(), arguments);
  });
  return status;
}

bool IsRunId(const std::string& word) {
  static const std::regex kId(R"(\d{8}-\d{6}-[0-9a-f]{6})");
  return !fs::exists(word) && std::regex_match(word, kId);
}

// Empty if `word` names no report, and no folder of results.
fs::path ReportIn(const fs::path& word) {
  const fs::path file = fs::is_directory(word) ? word / "report.json" : word;
  return file.extension() == ".json" && fs::is_regular_file(file) ? file : "";
}

// Each output, with the run and the model that it is of.
void AddRows(const Json& report, const std::string& origin, Json& rows) {
  if (!report.is_object() || report.value("outputs", Json()).empty())
    throw InputError("{} has no finished outputs to compare", origin);
  for (const Json& output : report["outputs"]) {
    if (!output.contains("name") || !output.contains("format") || !output.contains("bytes"))
      throw InputError("{} is not a report of Quarry's", origin);
    rows.push_back({{"from", origin}, {"model", report.value("model", "")}});
    rows.back().update(output);
  }
}

std::optional<double> Number(const Json& row, const Json::json_pointer& at) {
  return row.contains(at) && row.at(at).is_number() ? std::optional(row.at(at).get<double>())
                                                    : std::nullopt;
}

// By the source's perplexity, whose last digits depend on the worker, and the tasks' sizes.
bool WereScoredAlike(const Json& rows) {
  constexpr double kTolerance = 2e-4;
  std::map<std::string, double> first;
  const auto agrees = [&](const Json& row, const Json::json_pointer& at) {
    const std::optional<double> value = Number(row, at);
    return !value || std::abs(first.try_emplace(at.to_string(), *value).first->second - *value) <=
                         kTolerance * *value;
  };
  const Json::json_pointer eval("/eval");
  for (const Json& row : rows) {
    if (!agrees(row, eval / "source_perplexity")) return false;
    const Json tasks = row.contains(eval / "tasks") ? row.at(eval / "tasks") : Json::object();
    for (const auto& [task, scores] : tasks.items()) {
      if (!agrees(row, eval / "tasks" / task / "questions")) return false;
    }
  }
  return true;
}

std::string ComparisonText(const Json& rows) {
  struct Column {
    std::string title;
    Json::json_pointer score;
    bool is_share;
  };
  const Json::json_pointer eval("/eval");
  std::vector<Column> columns = {{"perplexity", eval / "perplexity", false},
                                 {"KL", eval / "kl", false},
                                 {"KL p99", eval / "kl_p99", false},
                                 {"top-1", eval / "top1", true}};
  std::set<std::string> tasks;
  for (const Json& row : rows) {
    if (!row.contains(eval / "kl")) continue;
    const Json own = row.value(eval / "tasks", Json::object());
    for (const auto& [task, scores] : own.items()) {
      if (tasks.insert(task).second)
        columns.push_back({task, eval / "tasks" / task / "accuracy", true});
    }
  }
  Table table = {{"from", "output", "format", "size"}};
  for (const Column& column : columns) table[0].push_back(column.title);
  for (const Json& row : rows) {
    auto& cells = table.emplace_back(std::vector<std::string>{
        row.at("from"), row.at("name"), row.at("format"), FormatBytes(row.at("bytes"))});
    for (const Column& column : columns) {
      const std::optional<double> value = Number(row, column.score);
      const auto error =
          Number(row, column.score.parent_pointer() / (column.score.back() + "_stderr"));
      cells.push_back(value ? ScoreText(*value, error, column.is_share) : "");
    }
  }
  return FormatTable(table) +
         (WereScoredAlike(rows)
              ? ""
              : "These were scored on different text or questions, or against different "
                "sources, so their figures cannot be compared.\n");
}

}  // namespace

int EvalCommand(const Arguments& arguments) {
  return ShowResult(Score(arguments.subjects, arguments), {}, arguments);
}

int CompareCommand(const Arguments& arguments) {
  Json rows = Json::array();
  std::vector<std::string> folders;
  for (const std::string& word : arguments.subjects) {
    if (IsRunId(word)) {
      WithCoordinator(arguments, [&](Client& client, Coordinator*) {
        AddRows(Report(client.Watch(word, 0, std::chrono::milliseconds(0)).status()), word, rows);
      });
    } else if (const fs::path file = ReportIn(word); !file.empty()) {
      AddRows(Json::parse(ReadFile(file), nullptr, false), word, rows);
    } else if (arguments.source.empty()) {
      throw InputError(
          "{} is no run's id, report or folder of results; to score it as a model, add --source",
          word);
    } else {
      folders.push_back(word);
    }
  }
  proto::RunStatus status;
  if (!folders.empty()) status = Score(folders, arguments);
  if (!status.outputs().empty()) AddRows(Report(status), status.id(), rows);
  if (!rows.empty()) std::cout << (arguments.json ? rows.dump(2) + '\n' : ComparisonText(rows));
  if (!folders.empty()) RequireDone(status);
  return 0;
}

}  // namespace quarry
