#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "model/checkpoint.h"
#include "model/layers.h"
#include "proto/plan.pb.h"
#include "proto/tasks.pb.h"
#include "quant/method_description.h"
#include "quant/quantized_layer.h"
#include "stages/job_spec.h"
#include "stages/stage.h"

namespace quarry {

// By whole layer name.
using LayerGrids = google::protobuf::Map<std::string, proto::Grid>;

// What an output holds of the model, by its format and its own keys.
struct OutputScope {
  bool quantizes = true;
  // If not empty, replaces the recipe's.
  std::string scheme;
  // Integer groups are multiples of this.
  int64_t least_group = 32;
  // If not empty, the only grids that it holds. The first replaces the recipe's.
  std::vector<Grid> grids;
  // Without being asked to by an override.
  bool quantizes_head = false;

  // Its job for a main unit can round the layers itself, which spares storing them twice.
  bool rounds_units = false;
  // It has encoders of its own, which take the place of `rtn`, or of every method.
  bool encodes_plainly = false;
  bool always_encodes = false;

  // Tensors that the decoder does not use.
  bool has_rest = false;
  bool has_embedding = true;
  bool has_head = true;
  bool has_mtp = true;
  // Eval runs its graph.
  bool runs = false;
};

// An output whose layers are decided.
struct OutputSpec {
  // With its name and any type filled in.
  proto::Output keys;
  OutputScope scope;
  // The layers to quantize.
  LayerGrids grids;
  // With its name, format, settings and layers.
  proto::PlannedOutput planned;
  const MethodDescription* method = nullptr;
};

// Whether the format's own encoders round all of the output.
inline bool Encodes(const OutputSpec& output) {
  return output.scope.always_encodes ||
         (output.scope.encodes_plainly && output.method->name == "rtn");
}

// A tune job, or one that is left to the format.
struct TunedLayers {
  Unit unit;
  LayerGrids grids;
  // Empty if it is left to the format.
  std::string key;
  // "block 3 of gptq".
  std::string label;
  // Of one that is.
  proto::TuneTask task;
  JobSpec spec;
};

// All that a format sees of the planner.
class OutputJobs {
 public:
  virtual ~OutputJobs() = default;

  virtual const Checkpoint& checkpoint() const = 0;
  // These read only the names.
  virtual proto::Weights Weights(const TensorShapes& tensors) = 0;
  virtual uint64_t Bytes(const TensorShapes& tensors) const = 0;
  // The source's tokenizer, templates and configs.
  virtual std::vector<proto::SourceFile> SideFiles() = 0;
  // Whether the recipe has eval.
  virtual bool evaluates() const = 0;

  // Returns the job's key. It waits for all checks so far.
  virtual std::string Add(const StageDescription& stage, const google::protobuf::Message& settings,
                          JobSpec spec) = 0;
};

// The job whose files are an output, and an estimate of their size.
struct PlannedFolder {
  std::string key;
  uint64_t bytes = 0;
};

// An output folder read back from its own files alone.
class PackedModel {
 public:
  virtual ~PackedModel() = default;

  // Every stored tensor; those left in float have their checkpoint names.
  virtual const TensorIndex& tensors() const = 0;

  // Nothing if the layer is stored in float.
  virtual std::optional<QuantizedLayer> Unpack(const std::string& layer) const = 0;
};

// A folder that is in a format, whoever wrote it.
struct FoundFolder {
  // Those that Open reads.
  std::vector<std::string> files;
  // Eval runs its graph.
  bool runs = false;
};

// One kind of output folder. What it cannot write, or its own loader would fail on, is an
// InputError that names the nearest thing that works. What may surprise goes into `notes`.
class Format {
 public:
  virtual ~Format() = default;

  virtual std::string_view name() const = 0;

  // Those of an output's keys that it takes, besides format, name and quantize.
  virtual std::vector<std::string> keys() const { return {}; }
  // For a format with types: the one that an output names, or else that of its scheme.
  virtual std::string ChooseType(const proto::Output& /*keys*/, const Grid& /*wanted*/) const {
    return "";
  }

  // Before and after the layers are decided.
  virtual OutputScope Scope(const proto::Output& keys, const Checkpoint& checkpoint,
                            std::set<std::string>& notes) const = 0;
  virtual void Check(const OutputSpec& output, const Architecture& architecture,
                     std::set<std::string>& notes) const = 0;

  // Says in the plan how it stores each layer, if the scheme does not.
  virtual void NameTypes(OutputSpec& /*output*/, const Checkpoint& /*checkpoint*/) const {}

  // The glob over layer names that a recipe's pattern stands for.
  virtual std::string Glob(const Architecture& /*architecture*/, const std::string& pattern) const {
    return pattern;
  }

  // Jobs that may still refuse the output, and so go before any tuning.
  virtual std::vector<std::string> PlanChecks(const OutputSpec& /*output*/,
                                              OutputJobs& /*jobs*/) const {
    return {};
  }
  virtual PlannedFolder Plan(const OutputSpec& output, const std::vector<TunedLayers>& tuned,
                             OutputJobs& jobs) const = 0;

  // For a model card, in Markdown: how to load the output from `folder`, which needs no quoting.
  virtual std::string Usage(const proto::Output& keys, const std::string& folder) const = 0;

  // Nothing if the folder is not in this format. A variant that Open would misread is an
  // InputError.
  virtual std::optional<FoundFolder> Recognize(const ModelFolder& folder,
                                               std::set<std::string>& notes) const = 0;
  virtual std::unique_ptr<PackedModel> Open(const Files& files,
                                            const Architecture& architecture) const = 0;
};

std::vector<const Format*> AllFormats();
std::vector<std::string> FormatNames();
// An unknown name is an InputError.
const Format& FindFormat(std::string_view name);

// An InputError if it is in none of them.
std::pair<const Format*, FoundFolder> RecognizeFolder(const ModelFolder& folder,
                                                      std::set<std::string>& notes);

// An InputError if the output has a key of another format.
void CheckKeys(const Format& format, const proto::Output& keys);

}  // namespace quarry
