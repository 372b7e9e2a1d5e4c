#include "coordinator/watch/summary.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "coordinator/report.h"
#include "coordinator/watch/schedule.h"

namespace quarry {
namespace {

using Json = nlohmann::ordered_json;
using proto::Verdict;

std::vector<std::string> Urls(const Verdict& verdict) {
  std::vector<std::string> urls;
  for (const proto::FinishedOutput& output : verdict.run().outputs()) {
    if (!output.published().empty()) urls.push_back(output.published());
  }
  return urls;
}

std::string Outcome(const Verdict& verdict) {
  if (verdict.kind() != Verdict::SUBMITTED) return Lower(Verdict::Kind_Name(verdict.kind()));
  if (!verdict.has_run()) return "would run";
  const bool is_published =
      verdict.run().state() == proto::RunStatus::DONE && !Urls(verdict).empty();
  return is_published ? "published" : StateName(verdict.run());
}

}  // namespace

std::string Headline(const proto::Watch& watch, const proto::Night& night) {
  std::map<std::string, int> counts;
  for (const Verdict& verdict : night.verdicts()) ++counts[Outcome(verdict)];
  if (!night.errors().empty()) counts["not listed"] = night.errors_size();
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [outcome, count] : counts) parts.push_back(std::format("{} {}", count, outcome));
  return Schedule(watch.schedule(), watch.time_zone()).Show(night.time()) + ": " +
         (parts.empty() ? "nothing new" : Join(parts));
}

std::vector<std::vector<std::string>> NightRows(const proto::Night& night) {
  std::vector<std::vector<std::string>> rows;
  for (const Verdict& verdict : night.verdicts()) {
    std::vector<std::string> details = Urls(verdict);
    if (!verdict.run().error().empty()) details.push_back(verdict.run().error());
    if (details.empty()) details.push_back(verdict.reason());
    rows.push_back({verdict.model(), Outcome(verdict),
                    (verdict.has_run() ? "run " + verdict.run().id() + ": " : "") + Join(details)});
  }
  for (const std::string& error : night.errors()) rows.push_back({"", "not listed", error});
  return rows;
}

nlohmann::ordered_json NightJson(const proto::Night& night) {
  Json json = {{"time", std::format("{:%FT%TZ}",
                                    std::chrono::sys_seconds(std::chrono::seconds(night.time())))},
               {"models", Json::array()},
               {"errors", std::vector(night.errors().begin(), night.errors().end())}};
  for (const Verdict& verdict : night.verdicts()) {
    Json& entry = json["models"].emplace_back(Json{{"model", verdict.model()},
                                                   {"commit", verdict.commit()},
                                                   {"outcome", Outcome(verdict)},
                                                   {"reason", verdict.reason()}});
    if (verdict.has_run())
      entry.update({{"run", verdict.run().id()}, {"published", Urls(verdict)}});
    if (!verdict.run().error().empty()) entry["error"] = verdict.run().error();
  }
  return json;
}

std::string WebhookBody(const proto::Watch& watch, const proto::Night& night) {
  std::string lines = std::format("Watch {}, {}", watch.name(), Headline(watch, night));
  for (const auto& row : NightRows(night))
    lines += std::format("\n{} {}: {}", row[0], row[1], row[2]);
  // To Slack these three begin links and mentions, and reasons quote other people's files.
  const std::string text =
      absl::StrReplaceAll(lines, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}});
  Json json = {{"watch", watch.name()}, {"text", text}};
  json.update(NightJson(night));
  return json.dump();
}

}  // namespace quarry
