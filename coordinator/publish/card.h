#pragma once

#include <string>
#include <string_view>

#include "proto/publish.pb.h"
#include "proto/run.pb.h"

namespace quarry {

// Where an upload keeps what is not the model.
inline constexpr const char* kRecipeFile = "quarry/recipe.yaml";
inline constexpr const char* kReportFile = "quarry/report.json";
inline constexpr const char* kLogFolder = "quarry/logs";

// README.md. The task's recipe has had its paths removed.
std::string ModelCard(const proto::PublishTask& task, const proto::FinishedOutput& output);

}  // namespace quarry
