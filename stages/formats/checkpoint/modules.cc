#include "stages/formats/checkpoint/modules.h"

#include <algorithm>
#include <format>
#include <regex>

#include "base/text.h"
#include "model/layers.h"
#include "stages/messages.h"

namespace quarry {
namespace {

using nlohmann::json;

// For a name within its block: the layer, those that servers fuse it with, and their fused name.
std::string FusedPattern(const std::string& name) {
  if (IsRouted(name)) return R"((?:mlp|block_sparse_moe)\.experts(?:\..*)?)";
  const size_t dot = name.rfind('.');
  std::string last = name.substr(dot + 1);
  static const std::vector<std::string> kFused = {"(?:q|k|v|qkv)_proj", "(?:gate|up|gate_up)_proj",
                                                  "in_proj_(?:qkv|z|qkvz)", "in_proj_(?:a|b|ba)"};
  for (const std::string& fused : kFused) {
    if (std::regex_match(last, std::regex(fused))) last = fused;
  }
  if (name.starts_with("block_sparse_moe.")) return R"((?:mlp|block_sparse_moe)\.)" + last;
  return std::regex_replace(name.substr(0, dot + 1), std::regex(R"(\.)"), R"(\.)") + last;
}

}  // namespace

Modules::Modules(Architecture architecture, LayerGrids grids, const TensorIndex& float_tensors)
    : architecture_(std::move(architecture)), grids_(std::move(grids)) {
  const Architecture& a = architecture_;
  for (const Unit& unit : AllUnits(a)) {
    std::vector<LayerSet> sets = LayerSets(a, unit);
    sets.push_back(GateLayers(a, unit));
    for (size_t set = 0; set < sets.size(); ++set) {
      if (sets[set].routed && set > 0) continue;
      for (const Layer& layer : sets[set].layers) names_.push_back(layer.name);
    }
  }
  if (a.has_mtp()) names_.emplace_back("mtp.fc");
  for (const auto& [name, tensor] : float_tensors) {
    const size_t first = name.starts_with("model.") ? 6 : 0;
    const std::string part = name.substr(first, name.find('.', first) - first);
    const bool known = part == "language_model" || part == "layers" || part == "embed_tokens" ||
                       part == "lm_head" || (part == "mtp" && a.has_mtp());
    // Anything else in a name would need escaping, and is no attribute of a Python module.
    const bool plain = std::ranges::all_of(
        part, [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; });
    if (!known && plain && !part.empty() && tensor.type.shape.size() >= 2) towers_.insert(part);
  }
}

std::map<json, std::vector<std::string>> Modules::Patterns(const Describe& describe) const {
  const Architecture& a = architecture_;
  const std::string decoder = a.prefix == "model."
                                  ? R"(model\.)"
                                  : R"((?:model\.(?:language_model\.)?|language_model\.model\.))";
  std::map<json, std::set<std::string>> patterns;
  // The blocks that share a description and a pattern within the block.
  std::map<std::pair<json, std::string>, std::vector<std::string>> blocks;
  for (const std::string& name : names_) {
    const auto grid = grids_.find(name);
    const json description = grid == grids_.end() ? json() : describe(FromMessage(grid->second));
    if (name == a.head_layer) {
      patterns[description].insert(R"((?:.*\.)?lm_head)");
    } else if (name == "mtp.fc") {
      patterns[description].insert(R"(mtp\.fc)");
    } else if (const std::string mtp = BlockPrefix(a, a.blocks); name.starts_with(mtp)) {
      patterns[description].insert(R"(mtp\.layers\.0\.)" + FusedPattern(name.substr(mtp.size())));
    } else {
      const std::string rest = name.substr((a.prefix + "layers.").size());
      const std::string block = rest.substr(0, rest.find('.'));
      auto& numbers = blocks[{description, FusedPattern(rest.substr(block.size() + 1))}];
      if (numbers.empty() || numbers.back() != block) numbers.push_back(block);
    }
  }
  for (const auto& [key, numbers] : blocks) {
    patterns[key.first].insert(
        std::format(R"({}layers\.(?:{})\.{})", decoder, Join(numbers, "|"), key.second));
  }
  for (const std::string& tower : towers_) {
    patterns[json()].insert(std::format(R"((?:.*\.)?{}\..*)", tower));
  }
  std::map<json, std::vector<std::string>> whole;
  for (const auto& [description, own] : patterns) {
    for (const std::string& pattern : own) whole[description].push_back("^" + pattern + "$");
  }
  return whole;
}

json Modules::Commonest(const Describe& describe) const {
  std::map<json, int> counts;
  for (const auto& [name, grid] : grids_) ++counts[describe(FromMessage(grid))];
  return std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; })
      ->first;
}

std::map<std::string, json> Modules::Exceptions(const Describe& describe) const {
  const json common = Commonest(describe);
  std::map<std::string, json> exceptions;
  for (const auto& [own, patterns] : Patterns(describe)) {
    for (const std::string& pattern : patterns) {
      if (own != (pattern.ends_with("lm_head$") ? json() : common)) exceptions[pattern] = own;
    }
  }
  return exceptions;
}

json Modules::DynamicRules(const Describe& describe) const {
  json rules = json::object();
  for (const auto& [pattern, own] : Exceptions(describe)) {
    if (!own.is_null()) {
      rules["+:" + pattern] = own;
      continue;
    }
    // vLLM builds all of the MTP head in float if any skip has these three letters in a row.
    const bool hides = pattern.starts_with("^mtp") && PacksMtp();
    rules["-:" + (hides ? "^m[t]p" + pattern.substr(4) : pattern)] = json::object();
  }
  return rules;
}

bool Modules::PacksMtp() const {
  return std::ranges::any_of(grids_,
                             [](const auto& grid) { return grid.first.starts_with("mtp."); });
}

std::set<std::string> Modules::Suffixes(bool packed) const {
  std::set<std::string> suffixes;
  for (const std::string& name : names_) {
    if (grids_.contains(name) != packed) continue;
    const size_t first = name.starts_with(architecture_.prefix) ? architecture_.prefix.size() : 0;
    const size_t end =
        IsRouted(name) ? name.find(kRoutedPart) + kRoutedPart.size() - 1 : name.size();
    suffixes.insert(name == architecture_.head_layer ? "lm_head" : name.substr(first, end - first));
  }
  return suffixes;
}

std::vector<std::string> Modules::BlockNames() const {
  const Architecture& a = architecture_;
  std::vector<std::string> names = {a.prefix + "layers"};
  if (a.prefix.starts_with("language_model.")) {
    names.insert(names.begin(), "model.language_model.layers");
  }
  if (PacksMtp()) names.emplace_back("mtp.layers");
  return names;
}

}  // namespace quarry
