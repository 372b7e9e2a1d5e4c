#pragma once

#include "proto/tasks.pb.h"
#include "stages/formats/onnx/graph.h"

namespace quarry::onnx_export {

// The nodes and weights of a task's unit. Those of all main units and the head's are a whole graph.
Graph DescribeUnit(const proto::ExportOnnxTask& task);

// The MTP head's whole graph, which points to the weights that it has in common with `ends`, the
// head's unit.
Graph DescribeMtp(const proto::ExportOnnxTask& task, const onnx::GraphProto& ends);

}  // namespace quarry::onnx_export
