#pragma once

#include <string>

#include "model/safetensors.h"
#include "proto/source.pb.h"

namespace quarry {

using SourceTensors = google::protobuf::Map<std::string, proto::SourceTensor>;

// An InputError if a file has changed since it was planned.
TensorIndex LocateTensors(const SourceTensors& tensors);

}  // namespace quarry
