#pragma once

#include <span>

#include "model/block.h"
#include "quant/samples.h"

namespace quarry {

// Block::Advance, with the states on the way rounded as storing them would. So a block's output is
// the same bits wherever it was stopped.
Block::State AdvanceAsStored(const Block& block, Block::State state, int first, int end);

// Every sample's Block::State before one layer set. They lie on disk, so memory does not grow with
// the number of samples. A device keeps the residual stream alone, in its own memory if there is
// room to spare: it computes a wide input sooner than it could fetch it.
class StoredStates {
 public:
  // Before the first set: the block's inputs, [samples, tokens, width].
  StoredStates(const Block& block, TensorParts inputs);

  // Moves all samples on to just before `set`, with the block's present weights. Uses files in
  // `folder`.
  void AdvanceTo(int set, const fs::path& folder);

  // For states that are loaded again and again.
  void Hold() { residual_ = Held(residual_, block_->ops()); }

  Block::State Load(std::span<const int64_t> samples) const;
  // Hands over what leaves the block, a slice of one of `inputs`' parts at a time.
  void PassOn(const TensorParts& inputs,
              const std::function<void(int64_t, const at::Tensor&)>& take) const;
  // One of Load's tensors alone.
  at::Tensor LoadResidual(std::span<const int64_t> samples) const;
  at::Tensor LoadInput(std::span<const int64_t> samples) const;

  int set() const { return set_; }
  // Loading needs the block's sets from this one on.
  int stored_set() const { return stored_set_; }
  const TensorParts& residual() const { return residual_; }
  int64_t samples() const { return residual_.shape()[0]; }
  int64_t tokens() const { return residual_.shape()[1]; }

 private:
  bool HasInputs() const { return stored_set_ > 0 && !block_->ops().on_device(); }

  const Block* block_;
  int set_ = 0;
  int stored_set_ = 0;
  TensorParts residual_;
  // Unused before the first set, and on a device.
  TensorParts input_;
  std::vector<std::unique_ptr<TempFolder>> files_;
};

}  // namespace quarry
