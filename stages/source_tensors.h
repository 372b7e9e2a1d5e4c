#pragma once

#include "model/safetensors.h"
#include "proto/tasks.pb.h"

namespace quarry {

// The tensors in these files, as ViewSource shows them. An InputError if a file has changed since
// it was planned.
TensorIndex LocateTensors(const proto::Weights& weights);

}  // namespace quarry
