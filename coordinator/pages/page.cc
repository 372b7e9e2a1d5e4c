#include "coordinator/pages/page.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_replace.h>

#include <cmath>
#include <format>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/text.h"
#include "coordinator/report.h"

namespace quarry {

// Made by cmake/Embed.cmake.
extern const std::string_view kPageScript;
extern const std::string_view kPageStyle;

namespace {

using Json = nlohmann::ordered_json;

// Only the one script may run. The chart library writes styles of its own.
std::string Policy() {
  std::string hash;
  if (!absl::HexStringToBytes(Hasher().Update(kPageScript).Finish(), &hash))
    throw std::logic_error("a digest is not hex");
  return std::format(
      "default-src 'none'; script-src 'sha256-{}'; style-src 'unsafe-inline'; img-src data:; "
      "base-uri 'none'; form-action 'none'",
      absl::Base64Escape(hash));
}

std::string Page(const std::string& policy, const Json& run) {
  return std::format(R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Quarry</title>
<link rel="icon" href="data:,">
<style>{}</style>
<body>
<noscript>This page needs JavaScript.</noscript>
<script id="run" type="application/json">{}</script>
<script>{}</script>
</html>
)",
                     policy, kPageStyle, SafeJson(run), kPageScript);
}

std::string Connecting() { return Policy() + "; connect-src 'self'"; }

double Milliseconds(double seconds) { return std::round(1000 * seconds) / 1000; }

}  // namespace

nlohmann::ordered_json RunData(const proto::RunStatus& status, const proto::Trace& trace) {
  Json data = Report(status);
  for (int i = 0; i < status.outputs_size(); ++i) {
    Json& lines = data["outputs"][i]["lines"] = Json::array();
    for (const ScoreLine& line : ScoreLines(status.outputs(i)))
      lines.push_back(Json::array({line.measure, line.output, line.source}));
  }
  Json jobs = Json::array();
  for (const proto::TracedJob& job : trace.jobs()) {
    jobs.push_back({{"label", job.label()},
                    {"stage", job.stage()},
                    {"state", Lower(proto::TracedJob::State_Name(job.state()))}});
    if (!job.metrics().empty()) {
      jobs.back()["metrics"] =
          std::map<std::string, double>(job.metrics().begin(), job.metrics().end());
    }
  }
  Json spans = Json::array();
  for (const proto::Span& span : trace.spans()) {
    spans.push_back({{"label", span.label()},
                     {"stage", span.stage()},
                     {"worker", span.worker()},
                     {"start", Milliseconds(span.start())},
                     {"seconds", Milliseconds(span.seconds())},
                     {"end", Lower(proto::Span::End_Name(span.end()))}});
    if (!span.failure().empty()) spans.back()["failure"] = span.failure();
  }
  data["source_bytes"] = trace.source_bytes();
  data["plan"] = std::move(jobs);
  data["spans"] = std::move(spans);
  return data;
}

std::string SafeJson(const nlohmann::ordered_json& json) {
  return absl::StrReplaceAll(json.dump(-1, ' ', false, Json::error_handler_t::replace),
                             {{"<", "\\u003c"}});
}

std::string ReportHtml(const proto::RunStatus& status, const proto::Trace& trace) {
  return Page(Policy(), RunData(status, trace));
}

std::string DashboardHtml() { return Page(Connecting(), nullptr); }

std::string DashboardPolicy() { return Connecting() + "; frame-ancestors 'none'"; }

}  // namespace quarry
