#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/plan/job_graph.h"
#include "coordinator/plan/samples.h"
#include "coordinator/plan/source_model.h"

namespace quarry {

// One forward pass of some samples through some version of the model.
struct Pass {
  Purpose purpose;
  // For labels.
  std::string subject;
  // If set, the weights are read back from this assemble job's files, in this format.
  std::string assembled;
  std::string format;
  // What those files lack, and the source supplies.
  TensorShapes left_out;
  // If set, these samples take the place of the purpose's. Their length may be an estimate.
  std::optional<proto::Data> samples;
};

// Plans forward passes. A pass must go block by block, so each step is cut by samples into parts
// that workers take side by side.
class PassPlanner {
 public:
  // Every job waits for those in `checks` at the time that it is added.
  PassPlanner(SourceModel& model, const SamplePlanner& samples, JobGraph& graph,
              const std::vector<std::string>& checks)
      : model_(model), samples_(samples), graph_(graph), checks_(checks) {}

  Parts Embed(const Pass& pass, const Parts& tokens);

  // `quantized` are the tune jobs, if any, whose layers stand in for the source's.
  Parts Forward(const Pass& pass, const Unit& unit, const Parts& hidden,
                const Parts& quantized = {});

  // `hidden` is what leaves the last main block.
  Parts MtpInput(const Pass& pass, const Parts& tokens, const Parts& hidden);

  // Adds to `inputs` the job that holds these weights, if one does.
  proto::Weights Weights(const Pass& pass, const TensorShapes& tensors, JobInputs& inputs);

  // The size of all parts of one step's result.
  uint64_t Bytes(Purpose purpose) const;

 private:
  struct Step {
    // For labels.
    std::string name;
    // Its settings, but for the weights and the samples.
    proto::ForwardTask task;
    TensorShapes tensors;
    // Whole inputs, and the one of which each job reads its own part.
    JobInputs inputs;
    Parts hidden;
    // Of one sample, and of any job.
    double cost = 0;
    uint64_t memory_bytes = 0;
    bool kept = false;
  };

  const proto::Data& Samples(const Pass& pass) const;
  std::vector<SampleRange> Ranges(const Pass& pass) const;
  Parts AddStep(const Pass& pass, Step step);

  SourceModel& model_;
  const SamplePlanner& samples_;
  JobGraph& graph_;
  const std::vector<std::string>& checks_;
};

}  // namespace quarry
