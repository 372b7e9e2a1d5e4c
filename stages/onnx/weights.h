#pragma once

#include "proto/tasks.pb.h"
#include "stages/formats/onnx/graph.h"
#include "stages/stage.h"

namespace quarry::onnx_export {

// Writes the data file of a task's graph.
void WriteWeights(const Graph& graph, const proto::ExportOnnxTask& task, const fs::path& path,
                  JobContext& job);

}  // namespace quarry::onnx_export
