#pragma once

#include <google/protobuf/descriptor.h>

#include <string>
#include <utility>
#include <vector>

// What the reader and the schema know of keys, beyond their fields' names and types.
namespace quarry {

// Those that a user may write in the message at the dotted `path`.
std::vector<std::string> Keys(const google::protobuf::Descriptor& message, const std::string& path);

// The least and the most, for a field of 32 bits.
std::pair<int64_t, int64_t> WholeRange(const google::protobuf::FieldDescriptor& field);
// Whether its zero is written `all`.
bool TakesAll(const google::protobuf::FieldDescriptor& field);
// Whether a real number runs from 0 to 1. Others are above 0.
bool IsShare(const google::protobuf::FieldDescriptor& field);

}  // namespace quarry
