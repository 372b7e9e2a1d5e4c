#pragma once

#include <string>

#include "stages/formats/mlc/types.h"
#include "stages/formats/table/read_back.h"

namespace quarry::mlc {

// Keeps the parts' files as shards, and writes the index of their tensors. An encoding is that of
// floats, or the name of the type.
void WriteTensorCache(const std::vector<table::Part>& parts, const Type& type, JobContext& job);

// For table::ReadBack.
table::FindEntry ReadTensorCache(const Files& files, const Type& type);

}  // namespace quarry::mlc
