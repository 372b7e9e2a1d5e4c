#pragma once

#include <string>
#include <vector>

#include "coordinator/plan/outputs.h"
#include "coordinator/plan/passes.h"

namespace quarry {

// Plans the jobs that cache inputs and tune.
class TuningPlanner {
 public:
  // Every job waits for those in `checks`. `tokens` are calibration's, if any output needs them.
  TuningPlanner(const proto::Recipe& recipe, SourceModel& model, PassPlanner& passes,
                JobGraph& graph, const std::vector<std::string>& checks, Parts tokens);

  // Goes unit by unit through all outputs at once, so that each cached input dies young. Returns
  // the tune jobs of each output.
  std::vector<std::vector<TunedLayers>> Add(const std::vector<ResolvedOutput>& outputs);

 private:
  // What enters and leaves one of `units_` in the source model. The pass goes only as far as it is
  // asked to.
  Parts Entering(size_t unit);
  Parts Leaving(size_t unit);

  bool BeginsChain(const ResolvedOutput& output, size_t unit) const;
  // The layers of each of a unit's tune jobs.
  std::vector<LayerGrids> CutLayers(const ResolvedOutput& output, const Unit& unit) const;
  // Returns the tune jobs, and adds them to `all`.
  Parts AddUnit(const ResolvedOutput& output, const Unit& unit, const JobInputs& inputs,
                std::vector<TunedLayers>& all);

  const proto::Recipe& recipe_;
  SourceModel& model_;
  const Architecture& architecture_;
  PassPlanner& passes_;
  JobGraph& graph_;
  const std::vector<std::string>& checks_;
  Parts tokens_;
  // Those of the main blocks, and then those of the MTP block.
  std::vector<Unit> units_;
  size_t main_units_;
  std::vector<Parts> leaving_;
};

}  // namespace quarry
