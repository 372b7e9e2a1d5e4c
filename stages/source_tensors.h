#pragma once

#include "model/chat.h"
#include "model/safetensors.h"
#include "proto/tasks.pb.h"
#include "stages/stage.h"

namespace quarry {

// The tensors in these files, as ViewSource shows them. An InputError if a file has changed since
// it was planned.
TensorIndex LocateTensors(const proto::Weights& weights);

// The contents of these small files, likewise checked.
SideFiles ReadSideFiles(const google::protobuf::RepeatedPtrField<proto::SourceFile>& files);

// The tensors in `file` of every part of a job's input.
TensorIndex IndexParts(const JobContext& job, const std::string& input, const char* file);

}  // namespace quarry
