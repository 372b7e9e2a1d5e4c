#include "cli/plan_view.h"

#include <algorithm>
#include <format>
#include <nlohmann/json.hpp>
#include <regex>

#include "base/text.h"
#include "cli/table.h"
#include "coordinator/report.h"
#include "stages/description.h"

namespace quarry {
namespace {

using Json = nlohmann::ordered_json;

// "0-3, 7".
std::string Ranges(const std::vector<int>& numbers) {
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(numbers[first])
                                   : std::format("{}-{}", numbers[first], numbers[last]));
  }
  return Join(ranges);
}

std::string Describe(const proto::PlannedLayer& layer) {
  if (!layer.type().empty()) return layer.type();
  if (layer.scheme().empty()) return "float";
  if (layer.group_size() == 0) return layer.scheme() + ", by rows";
  return std::format("{}, groups of {}, {}symmetric", layer.scheme(), layer.group_size(),
                     layer.symmetric() ? "" : "a");
}

std::string Describe(const proto::Budget& budget) {
  return std::format(
      "  {:.3f} bits for each weight, from {}. The run measures the layers, and then chooses anew",
      budget.bits(), Join(std::vector(budget.schemes().begin(), budget.schemes().end())));
}

// One row for the layers that differ only in their block and expert.
Table LayerRows(const proto::PlannedOutput& output) {
  static const std::regex kNumber(R"(\.(\d+)\.)");
  Table rows;
  std::vector<std::vector<int>> blocks;
  for (const proto::PlannedLayer& layer : output.layers()) {
    const std::vector<std::string> row = {std::regex_replace(layer.name(), kNumber, ".*."), "",
                                          Describe(layer), layer.reason()};
    const size_t index = std::ranges::find(rows, row) - rows.begin();
    if (index == rows.size()) {
      rows.push_back(row);
      blocks.emplace_back();
    }
    std::smatch match;
    if (!std::regex_search(layer.name(), match, kNumber)) continue;
    const int block = std::stoi(match[1]);
    if (blocks[index].empty() || blocks[index].back() != block) blocks[index].push_back(block);
  }
  for (size_t i = 0; i < rows.size(); ++i) rows[i][1] = Ranges(blocks[i]);
  rows.insert(rows.begin(), {"layers", "blocks", "become", "because of"});
  rows.push_back({"all other tensors", "", "not quantized"});
  return rows;
}

Json StageCounts(const proto::Plan& plan) {
  Json counts = Json::object();
  for (const proto::Job& job : plan.jobs()) counts[job.stage()] = counts.value(job.stage(), 0) + 1;
  return counts;
}

// The keys that are set, but for `data`.
Json Choices(const proto::DataSource& source) {
  Json keys = Json::object();
  if (source.has_config()) keys["config"] = source.config();
  if (source.has_split()) keys["split"] = source.split();
  if (source.has_column()) keys["column"] = source.column();
  if (source.has_weight()) keys["weight"] = source.weight();
  return keys;
}

std::string Describe(const proto::Data& data) {
  std::vector<std::string> sources;
  for (const proto::DataSource& source : data.sources()) {
    const Json keys = Choices(source);
    sources.push_back(source.data() + (keys.empty() ? "" : " " + keys.dump()));
  }
  return std::format("{} samples of {} tokens from {}", data.samples(), data.tokens(),
                     sources.empty() ? data.data() : Join(sources, " and "));
}

Json ToJson(const proto::Data& data) {
  Json sources = Json::array();
  for (const proto::DataSource& source : data.sources()) {
    sources.push_back({{"data", source.data()}});
    sources.back().update(Choices(source));
  }
  return {{"data", sources.empty() ? Json(data.data()) : sources},
          {"samples", data.samples()},
          {"tokens", data.tokens()}};
}

bool Calibrates(const proto::Plan& plan) {
  return StageCounts(plan).contains(kCacheInputsStage.name);
}

// The names of the outputs that share each.
std::vector<std::vector<std::string>> Tunings(const proto::Plan& plan) {
  std::vector<std::vector<std::string>> tunings;
  for (const proto::PlannedOutput& output : plan.outputs()) {
    if (output.tuning() > tunings.size()) tunings.emplace_back();
    if (output.tuning() > 0) tunings[output.tuning() - 1].push_back(output.name());
  }
  return tunings;
}

std::string Chain(const proto::Quantize& settings) {
  return settings.chain() == 0 ? "all" : std::to_string(settings.chain());
}

}  // namespace

std::string PlanText(const proto::Plan& plan) {
  const proto::Recipe& recipe = plan.recipe();
  const Json counts = StageCounts(plan);
  std::vector<std::string> stages;
  for (const auto& [stage, count] : counts.items()) {
    stages.push_back(std::format("{} {}", count.get<int>(), stage));
  }
  Table summary = {
      {"Model", recipe.model()},
      {"Calibration", Calibrates(plan) ? Describe(recipe.calibration()) : "not needed"},
      {"Eval", recipe.skip_eval() ? "off" : Describe(recipe.eval())},
      {"Jobs", std::format("{}: {}", plan.jobs_size(), Join(stages))},
      {"Memory", std::format("about {} for each worker", FormatBytes(plan.memory_bytes()))},
      {"Disk", std::format("about {} in QUARRY_HOME", FormatBytes(plan.disk_bytes()))}};
  for (const std::vector<std::string>& names : Tunings(plan)) {
    if (plan.outputs_size() > 1) summary.push_back({"One tuning", "for " + Join(names)});
  }
  for (const proto::PlannedOutput& output : plan.outputs()) {
    if (output.repo().empty()) continue;
    const bool is_public = recipe.publish().has_private_() && !recipe.publish().private_();
    summary.push_back(
        {"Publish", std::format("{} to {}, {}, if KL is at most {}", output.name(), output.repo(),
                                is_public ? "public" : "private", output.gate().max_kl())});
  }
  for (const std::string& note : plan.notes()) summary.push_back({"Note", note});

  std::string text = FormatTable(summary);
  for (const proto::PlannedOutput& output : plan.outputs()) {
    const proto::Quantize& settings = output.quantize();
    text += std::format("\nOutput {}: format {}, {}, ", Printable(output.name()), output.format(),
                        FormatBytes(output.bytes()));
    if (!output.type().empty()) text += std::format("type {}, ", output.type());
    if (!output.has_quantize()) {
      text += recipe.compare().empty() ? "in float\n" : "only scored\n";
      continue;
    }
    text += "method " + settings.method();
    if (settings.iterations() > 0) {
      text += std::format(", {} iterations of {} samples", settings.iterations(),
                          settings.batch_size());
    }
    if (settings.has_chain()) text += ", chain " + Chain(settings);
    if (output.has_budget()) text += '\n' + Describe(output.budget());
    text += '\n' + FormatTable(LayerRows(output), "  ");
  }
  return text;
}

std::string PlanJson(const proto::Plan& plan) {
  const proto::Recipe& recipe = plan.recipe();
  Json json = {{"model", recipe.model()},
               {"calibration", Calibrates(plan) ? ToJson(recipe.calibration()) : Json()},
               {"eval", recipe.skip_eval() ? Json() : ToJson(recipe.eval())},
               {"jobs", {{"total", plan.jobs_size()}, {"stages", StageCounts(plan)}}},
               {"tunings", Tunings(plan)},
               {"memory_bytes", plan.memory_bytes()},
               {"disk_bytes", plan.disk_bytes()},
               {"notes", std::vector<std::string>(plan.notes().begin(), plan.notes().end())}};
  for (const proto::PlannedOutput& output : plan.outputs()) {
    const proto::Quantize& settings = output.quantize();
    Json layers = Json::array();
    for (const proto::PlannedLayer& layer : output.layers()) {
      Json& entry = layers.emplace_back(
          Json{{"name", layer.name()}, {"scheme", nullptr}, {"reason", layer.reason()}});
      if (!layer.type().empty()) entry["type"] = layer.type();
      if (layer.scheme().empty()) continue;
      entry.update({{"scheme", layer.scheme()},
                    {"group_size", layer.group_size()},
                    {"symmetric", layer.symmetric()}});
    }
    json["outputs"].push_back(
        {{"name", output.name()},
         {"format", output.format()},
         {"type", output.type().empty() ? Json() : Json(output.type())},
         {"bytes", output.bytes()},
         {"method", output.has_quantize() ? Json(settings.method()) : Json()},
         {"iterations", settings.iterations()},
         {"batch_size", settings.batch_size()},
         {"chain", settings.chain() == 0 ? Json("all") : Json(settings.chain())},
         {"repo", output.repo().empty() ? Json() : Json(output.repo())},
         {"max_kl", output.gate().has_max_kl() ? Json(output.gate().max_kl()) : Json()},
         {"layers", layers}});
    if (output.has_budget()) json["outputs"].back()["budget"] = BudgetJson(output.budget());
  }
  return json.dump(2) + '\n';
}

}  // namespace quarry
