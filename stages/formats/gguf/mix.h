#pragma once

#include <set>
#include <string>

#include "stages/formats/gguf/types.h"

namespace quarry::gguf {

// The type of each of an output's tensors: as the recipe's rules have it, and else as
// llama-quantize would choose.
class Mix {
 public:
  Mix(const OutputSpec& output, const Checkpoint& checkpoint);

  ggml_type TypeOf(const table::Entry& entry, const Unit& unit) const;

 private:
  ggml_type Mixed(const table::Entry& entry, int64_t block) const;

  const FileType& file_;
  const LayerGrids& grids_;
  const TensorIndex& tensors_;
  const Architecture& a_;
  // With the MTP block.
  int64_t blocks_;
  // Tuned layers keep the type that they were tuned for.
  bool mixes_;
  std::set<std::string> overridden_;
  bool skips_head_ = false;
};

}  // namespace quarry::gguf
