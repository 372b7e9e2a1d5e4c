#pragma once

#include "proto/tasks.pb.h"
#include "quant/quantized_layer.h"
#include "stages/stage.h"

namespace quarry {

// All of the stage "tune" but storing its result.
QuantizedLayers Tune(const proto::TuneTask& task, JobContext& job);

}  // namespace quarry
