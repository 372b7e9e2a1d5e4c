#pragma once

#include <map>
#include <string>
#include <vector>

#include "stages/formats/table/read_back.h"

namespace quarry::gguf {

inline constexpr const char* kArchitectureKey = "general.architecture";

// What the files of one model hold.
struct Contents {
  std::string family;
  std::map<std::string, table::StoredEntry> tensors;
};

// An InputError unless these are one whole file, or all parts of one that was split.
void RequireOneModel(const std::vector<std::string>& names);

Contents ReadContents(const Files& files);

}  // namespace quarry::gguf
