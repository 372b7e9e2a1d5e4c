#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "coordinator/plan/job_graph.h"
#include "coordinator/plan/samples.h"
#include "coordinator/plan/source_model.h"

namespace quarry {

// Plans calibration's forward passes. A pass must go block by block, so each step is cut by samples
// into parts that workers take side by side.
class PassPlanner {
 public:
  // Every job waits for those in `checks` at the time that it is added. The passes take only the
  // first `most_samples`.
  PassPlanner(SourceModel& model, const SamplePlanner& samples, JobGraph& graph,
              const std::vector<std::string>& checks, int64_t most_samples = INT64_MAX)
      : model_(model), samples_(samples), graph_(graph), checks_(checks), most_(most_samples) {}

  Parts Embed(const Parts& tokens);

  // `subject` is for labels. `quantized` are the tune jobs, if any, whose layers stand in for the
  // source's.
  Parts Forward(const std::string& subject, const Unit& unit, const Parts& hidden,
                const Parts& quantized = {});

  // `hidden` is what leaves the last main block.
  Parts MtpInput(const Parts& tokens, const Parts& hidden);

  // The size of all parts of one step's result.
  uint64_t Bytes() const;

  int64_t samples() const { return std::min<int64_t>(most_, data().samples()); }
  int64_t tokens() const { return data().tokens(); }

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
  };

  const proto::Data& data() const { return samples_.Section(Purpose::kCalibration); }
  Parts AddStep(const std::string& subject, Step step);

  SourceModel& model_;
  const SamplePlanner& samples_;
  JobGraph& graph_;
  const std::vector<std::string>& checks_;
  int64_t most_;
};

}  // namespace quarry
