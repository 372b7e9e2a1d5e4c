#pragma once

#include <string>
#include <vector>

#include "coordinator/plan/parts.h"
#include "coordinator/plan/source_model.h"
#include "proto/eval.pb.h"

namespace quarry {

// A version of the model that eval computes with.
struct Subject {
  // For labels.
  std::string name = kSourceName;
  // The job whose files hold its weights, and their format. Empty for the source.
  std::string folder;
  std::string format;
  // What those files lack, and the source supplies.
  TensorShapes left_out;
  // Of the files, and of the head if that is quantized.
  uint64_t bytes = 0;
  uint64_t head_bytes = 0;
  bool has_mtp = false;
  // It is an ONNX graph to run.
  bool runs = false;
};

// As much of some windows or questions as one job takes.
struct Portion {
  proto::Portion settings;
  // "tokens" or "questions".
  JobInputs inputs;
  // Estimates, for questions.
  int64_t samples = 0;
  int64_t tokens = 0;
  // For labels: " on piqa, part 2/8".
  std::string suffix;

  int64_t rows() const { return samples * tokens; }
};

// Plans eval's forward passes. A job takes one portion through one unit, or through several small
// ones in turn.
class EvalPasses {
 public:
  // Every job waits for those in `checks` at the time that it is added.
  EvalPasses(SourceModel& model, JobGraph& graph, const std::vector<std::string>& checks)
      : model_(model), a_(model.architecture()), graph_(graph), checks_(checks) {}

  // Returns the job of what leaves the last main block.
  std::string AddMain(const Subject& subject, const Portion& portion);
  // From that, to what leaves the MTP block.
  std::string AddMtp(const Subject& subject, const Portion& portion, const std::string& hidden);

  // The one place that says where a subject's tensors come from. Adds to `inputs` the job that
  // holds them, if one does.
  proto::Weights Weights(const Subject& subject, const TensorShapes& tensors, JobInputs& inputs);

  uint64_t HiddenBytes(const Portion& portion) const;

 private:
  // Without `hidden`, it begins with the embedding.
  std::string AddJob(const Subject& subject, const Portion& portion, const std::vector<Unit>& units,
                     const std::string& hidden);

  SourceModel& model_;
  const Architecture& a_;
  JobGraph& graph_;
  const std::vector<std::string>& checks_;
};

}  // namespace quarry
