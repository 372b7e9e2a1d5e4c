#pragma once

#include <nlohmann/json.hpp>

#include "stages/formats/checkpoint/layout.h"
#include "stages/formats/checkpoint/modules.h"
#include "stages/formats/format.h"

namespace quarry {

// A format that is the source's checkpoint with some layers packed, and a quantization_config that
// says which.
class CheckpointFormat : public Format {
 public:
  OutputScope Scope(const proto::Output& keys, const Checkpoint& checkpoint,
                    std::set<std::string>& notes) const final;
  void Check(const OutputSpec& output, const Architecture& architecture,
             std::set<std::string>& notes) const final;
  PlannedFolder Plan(const OutputSpec& output, const std::vector<TunedLayers>& tuned,
                     OutputJobs& jobs) const final;
  std::optional<FoundFolder> Recognize(const ModelFolder& folder,
                                       std::set<std::string>& notes) const final;
  std::unique_ptr<PackedModel> Open(const Files& files,
                                    const Architecture& architecture) const final;

  // The stages "pack" and "assemble". `quantized` is the index of a file of QuantizedLayers.
  void Pack(const proto::PackTask& task, const TensorIndex& quantized, JobContext& job) const;
  void Assemble(const proto::AssembleTask& task, JobContext& job) const;

  // Rises whenever the same layers would be written differently.
  virtual uint32_t version() const = 0;
  virtual const Layout& FindLayout(const std::string& layout) const = 0;

 protected:
  // The variant of the format that can hold all these layers. Refuses and notes as Check does.
  virtual std::string ChooseLayout(const Architecture& architecture, const LayerGrids& layers,
                                   std::set<std::string>& notes) const = 0;
  virtual nlohmann::json Config(const Modules& modules, const std::string& layout) const = 0;
  // Whether a quantization_config is of this format. Refuses and notes as Recognize does.
  virtual bool Owns(const nlohmann::json& config, std::set<std::string>& notes) const = 0;
  // The layout that it names.
  virtual std::string LayoutOf(const nlohmann::json& /*config*/) const { return ""; }
  // A file that repeats the quantization_config, if the format has one.
  virtual std::string ConfigFile() const { return ""; }

  // Whether Mixtral's router and experts are stored under other families' names, as loaders
  // need that take transformers' fused experts apart.
  virtual bool RenamesExperts() const { return true; }

  // For ChooseLayout.

  // The first layer, by name, for which `test` holds. Empty if there is none.
  using LayerTest = std::function<bool(const std::string& name, const Grid& grid)>;
  static std::string FindLayer(const LayerGrids& layers, const LayerTest& test);
  // An InputError if it holds for any: "format F cannot hold LAYER `what`; `advice`".
  void Refuse(const LayerGrids& layers, const LayerTest& test, std::string_view what,
              std::string_view advice) const;
  void RefuseFloats(const LayerGrids& layers) const;
  void NoteRenamedExperts(const Architecture& architecture, std::set<std::string>& notes) const;
  // For Owns: an InputError unless `found` is one of those that can be read.
  static void RequireVariant(std::string_view what, const std::string& found,
                             const std::vector<std::string>& readable);
  // For Usage.
  static std::string WithTransformers(std::string_view package, const std::string& folder);
  static std::string WithGptqModel(const std::string& folder);
  // For formats that transformers loads through GPTQModel, but only at their plainest.
  void CheckForGptqModel(const Architecture& architecture, const LayerGrids& layers, bool mixed,
                         std::set<std::string>& notes) const;
};

const CheckpointFormat& FindCheckpointFormat(std::string_view name);

}  // namespace quarry
