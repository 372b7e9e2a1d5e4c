#pragma once

#include <string>

#include "stages/formats/format.h"

namespace quarry {

// Adds the job that refuses an output whose runtime computes in fp16, if the model's activations do
// not fit that. Its message says to give the output `instead`.
std::string PlanRangeCheck(const OutputSpec& output, bool wide_residual, const std::string& instead,
                           OutputJobs& jobs);

}  // namespace quarry
