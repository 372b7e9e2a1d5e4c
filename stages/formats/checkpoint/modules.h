#pragma once

#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "stages/formats/format.h"

namespace quarry {

// A model's linear layers as a quantization_config must name them. Loaders rename the decoder of a
// multimodal model, and fuse layers under new names, so only a regex finds a layer in all of them.
class Modules {
 public:
  // `float_tensors` are all that the output stores unpacked.
  Modules(Architecture architecture, LayerGrids grids, const TensorIndex& float_tensors);

  const Architecture& architecture() const { return architecture_; }

  // A format's own words for a grid.
  using Describe = std::function<nlohmann::json(const Grid&)>;
  // Regexes that match whole names, by the description of their layers; null for those in float.
  std::map<nlohmann::json, std::vector<std::string>> Patterns(const Describe& describe) const;
  nlohmann::json Commonest(const Describe& describe) const;
  // The description of each pattern whose layers are not as goes without saying: the commonest in a
  // block, and float for the head.
  std::map<std::string, nlohmann::json> Exceptions(const Describe& describe) const;
  // The same as GPTQModel's `dynamic` section.
  nlohmann::json DynamicRules(const Describe& describe) const;

  // The ends of names, such as "layers.3.mlp.down_proj", with a block's routed experts as one.
  std::set<std::string> Suffixes(bool packed) const;

  // The prefixes of packed blocks, as stored and as transformers has them in memory.
  std::vector<std::string> BlockNames() const;

  bool packs_head() const { return grids_.contains(architecture_.head_layer); }
  // Top-level parts that the decoder does not use, such as "visual".
  const std::set<std::string>& towers() const { return towers_; }

 private:
  bool PacksMtp() const;

  Architecture architecture_;
  LayerGrids grids_;
  // Of every linear layer in the decoder, with a block's first expert standing for all.
  std::vector<std::string> names_;
  std::set<std::string> towers_;
};

// From Mixtral's names for a router and experts to the usual ones, or back.
template <typename ByName>
ByName RenameExperts(const ByName& all, bool back) {
  ByName renamed;
  for (const auto& [stored, value] : all) {
    std::string name = stored + ".";
    for (auto [from, to] : {std::pair<std::string, std::string>(".block_sparse_moe.", ".mlp."),
                            {".w1.", ".gate_proj."},
                            {".w3.", ".up_proj."},
                            {".w2.", ".down_proj."}}) {
      if (back) std::swap(from, to);
      if (const size_t at = name.find(from); at != std::string::npos)
        name.replace(at, from.size(), to);
    }
    name.pop_back();
    renamed[name] = value;
  }
  return renamed;
}

}  // namespace quarry
