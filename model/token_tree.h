#pragma once

#include <span>
#include <vector>

#include "model/mixers.h"

namespace quarry {

// Sequences that share the rows of the tokens with which they begin alike. Only a mixer must know:
// all else in a block takes each row alone.
class TokenTree {
 public:
  // For each row, the earlier row of the token before it, or -1.
  explicit TokenTree(std::span<const int32_t> parents);

  // As Mixer::Mix, with each row seeing its ancestors.
  at::Tensor Mix(Mixer& mixer, const at::Tensor& input, const at::Tensor& projected) const;

 private:
  // Whole sequences, padded at their ends to one length.
  struct Batch {
    int64_t tokens = 0;
    // For each of its places, the row that it repeats, and the row that takes its result or -1.
    std::vector<int32_t> from;
    std::vector<int32_t> to;
  };

  std::vector<Batch> batches_;
};

}  // namespace quarry
