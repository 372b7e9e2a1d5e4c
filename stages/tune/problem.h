#pragma once

#include "quant/problem.h"
#include "stages/device.h"
#include "stages/job_weights.h"

namespace quarry {

// A unit on the job's device, with no grids or activations yet. Valid while `weights` lives.
inline TuningProblem BlankProblem(const JobWeights& weights, const Unit& unit) {
  return {.architecture = weights.architecture(),
          .unit = unit,
          .load = weights.loader(),
          .load_rows = [&](const std::string& name, int64_t first,
                           int64_t count) { return LoadRows(weights.Stored(name), first, count); },
          .backend = &JobBackend(),
          .product_type = JobBackend().product_type()};
}

}  // namespace quarry
