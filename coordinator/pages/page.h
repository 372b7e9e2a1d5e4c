#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "proto/run.pb.h"
#include "proto/trace.pb.h"

namespace quarry {

// What draw.js draws of a run: its report.json, with scores in words and its trace.
nlohmann::ordered_json RunData(const proto::RunStatus& status, const proto::Trace& trace);

// JSON that may stand in a <script>.
std::string SafeJson(const nlohmann::ordered_json& json);

// The content of report.html.
std::string ReportHtml(const proto::RunStatus& status, const proto::Trace& trace);

// The same page with no run in it, which then asks its server, and its Content-Security-Policy.
std::string DashboardHtml();
std::string DashboardPolicy();

}  // namespace quarry
