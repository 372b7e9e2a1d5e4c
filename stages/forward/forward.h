#pragma once

#include "model/tensor_io.h"
#include "stages/job_weights.h"

namespace quarry {

// What the "eval" jobs of all blocks would make of the job's input "tokens", in its scratch folder.
TensorParts ForwardThroughAll(const JobWeights& weights, JobContext& job);

}  // namespace quarry
