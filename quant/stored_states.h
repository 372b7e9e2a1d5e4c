#pragma once

#include <optional>
#include <span>

#include "model/block.h"
#include "model/tensor_io.h"

namespace quarry {

// Of cached activations.
inline constexpr at::ScalarType kStoredType = at::kBFloat16;

// Block::Advance, with the states on the way rounded as storing them would. So a block's output is
// the same bits wherever it was stopped.
Block::State AdvanceAsStored(const Block& block, Block::State state, int first, int end);

// Every sample's Block::State before one layer set. They lie on disk, so memory does not grow with
// the number of samples.
class StoredStates {
 public:
  // Before the first set: the block's inputs, [samples, tokens, width].
  StoredStates(const Block& block, TensorParts inputs);

  // Moves all samples on to just before `set`, with the block's present weights. Uses files in
  // `folder`.
  void AdvanceTo(int set, const fs::path& folder);

  Block::State Load(std::span<const int64_t> samples) const;
  // One of its tensors alone.
  at::Tensor LoadResidual(std::span<const int64_t> samples) const;
  at::Tensor LoadInput(std::span<const int64_t> samples) const;

  int set() const { return set_; }
  int64_t samples() const { return residual_.shape()[0]; }
  int64_t tokens() const { return residual_.shape()[1]; }

 private:
  const Block* block_;
  int set_ = 0;
  TensorParts residual_;
  // Unused before the first set.
  TensorParts input_;
  std::vector<std::unique_ptr<TempFolder>> files_;
};

// Calls `visit` with each slice of `samples`.
void ForEachSlice(std::span<const int64_t> samples, int64_t tokens,
                  const std::function<void(std::span<const int64_t>)>& visit);

// 0, 1, 2 and so on.
std::vector<int64_t> AllSamples(int64_t count);

}  // namespace quarry
