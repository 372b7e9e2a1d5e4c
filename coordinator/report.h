#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "proto/run.pb.h"

namespace quarry {

// "running", "done", "failed" or "cancelled".
std::string StateName(const proto::RunStatus& status);

// Whether nothing more will happen to it by itself.
inline bool HasEnded(const proto::RunStatus& status) {
  return status.state() != proto::RunStatus::RUNNING && !status.sending_log();
}

uint64_t OutputBytes(const proto::FinishedOutput& output);

// "0.0931 ± 0.0042", or "84.3 ± 0.4 %" for a share.
std::string ScoreText(double value, std::optional<double> error, bool is_share);

// One score, worded for people, each figure with its standard error.
struct ScoreLine {
  std::string measure;
  std::string output;
  // Empty if the measure is a comparison with the source.
  std::string source;
};
std::vector<ScoreLine> ScoreLines(const proto::FinishedOutput& output);

// The content of report.json, for a run in any state.
nlohmann::ordered_json Report(const proto::RunStatus& status);
// How a target was spent.
nlohmann::ordered_json BudgetJson(const proto::Budget& budget);
std::string ReportJson(const proto::RunStatus& status);

}  // namespace quarry
