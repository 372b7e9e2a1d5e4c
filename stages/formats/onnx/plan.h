#pragma once

#include "stages/formats/format.h"

namespace quarry::onnx_export {

// The job that writes the runtime's config and the side files. It is quick, and so serves as a
// check.
PlannedFolder PlanConfig(const OutputSpec& output, OutputJobs& jobs);

// That, and the jobs that write and join the graphs.
PlannedFolder PlanFolder(const OutputSpec& output, const std::vector<TunedLayers>& tuned,
                         OutputJobs& jobs);

}  // namespace quarry::onnx_export
