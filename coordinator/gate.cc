#include "coordinator/gate.h"

#include <cmath>
#include <format>
#include <map>

#include "base/text.h"
#include "proto/outcome.h"

namespace quarry {

proto::FinishedOutput JudgeOutput(const proto::JobResult& folder,
                                  const std::vector<const proto::JobResult*>& scores,
                                  const proto::Gate& gate) {
  proto::FinishedOutput output;
  *output.mutable_files() = folder.files();
  std::map<std::string, double> all;
  for (const proto::JobResult* result : scores) {
    if (result != nullptr) all.insert(result->metrics().begin(), result->metrics().end());
  }
  all.erase(kDeviceBytesMetric);
  output.mutable_scores()->insert(all.begin(), all.end());

  const auto score = [&](const std::string& name) { return all.contains(name) ? all[name] : NAN; };
  const auto check = [&](const std::string& key, double value, const std::string& what) {
    const auto* field = proto::Gate::descriptor()->FindFieldByName(key);
    if (!proto::Gate::GetReflection()->HasField(gate, field)) return;
    const double limit = proto::Gate::GetReflection()->GetDouble(gate, field);
    if (key.starts_with("min_") ? value >= limit : value <= limit) return;
    output.add_failed_gates(std::format("{} is {:.4g}, but {} is {:.4g}", what, value, key, limit));
  };
  check("max_source_perplexity", score("passage_perplexity"),
        "the source's perplexity on plain English");
  check("max_kl", score("kl"), "KL");
  check("max_kl_p99", score("kl_p99"), "the 99th percentile of KL");
  check("max_perplexity", score("perplexity"), "perplexity");
  check("min_top1", score("top1"), "top-1 agreement");
  check("min_draft_acceptance", score("draft_acceptance"), "draft acceptance");
  for (const auto& [name, value] : all) {
    if (!name.starts_with("tasks/") || !name.ends_with("/accuracy")) continue;
    const std::string stem = name.substr(0, name.rfind('/') + 1);
    const std::string on = " on " + stem.substr(6, stem.size() - 7);
    check("min_accuracy", value, "accuracy" + on);
    // Rounded, or 0.62 - 0.60 would exceed 0.02.
    const double drop = std::round(1e12 * (score(stem + "source_accuracy") - value)) / 1e12;
    check("max_accuracy_drop", drop, "the drop in accuracy" + on);
    check("max_flips", score(stem + "flips"), "the share of flipped answers" + on);
  }
  return output;
}

std::string GateFailures(const proto::RunStatus& status) {
  std::vector<std::string> failures;
  for (const proto::FinishedOutput& output : status.outputs()) {
    if (output.failed_gates().empty()) continue;
    failures.push_back(std::format(
        "output '{}' failed its gate: {}", output.name(),
        Join(std::vector(output.failed_gates().begin(), output.failed_gates().end()), "; ")));
  }
  return Join(failures, "; ");
}

}  // namespace quarry
