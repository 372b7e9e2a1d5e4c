#include "quant/stored_states.h"

#include "model/device.h"
#include "model/sizes.h"

namespace quarry {

Block::State AdvanceAsStored(const Block& block, Block::State state, int first, int end) {
  const auto round = [](const at::Tensor& x) { return x.to(kStoredType).to(x.scalar_type()); };
  for (int set = first; set < end; ++set) {
    if (set > first && !block.ops().on_device()) {
      state = {round(state.residual), round(state.input), state.tokens};
    } else if (set > first && !block.sets()[set].norm_before.empty() &&
               state.residual.scalar_type() != kStoredType) {
      state = block.Begin(round(state.residual).unflatten(0, {-1, state.tokens}), set);
    }
    state = block.Advance(std::move(state), set, set + 1);
  }
  return state;
}

StoredStates::StoredStates(const Block& block, TensorParts inputs)
    : block_(&block), residual_(std::move(inputs)) {}

void StoredStates::AdvanceTo(int set, const fs::path& folder) {
  const Ops& ops = block_->ops();
  const std::vector<LayerSet>& sets = block_->sets();
  set_ = stored_set_;
  int stored = set;
  while (ops.on_device() && sets[stored].norm_before.empty()) --stored;
  if (stored > set_) {
    auto files = std::make_unique<TempFolder>(folder);
    std::optional<SampleWriter> input;
    std::optional<SampleWriter> residual;
    if (!ops.on_device()) {
      input.emplace(ops, files->path() / "input",
                    std::vector{samples(), tokens(), sets[set].inputs});
    }
    if (std::ranges::any_of(std::span(sets).subspan(set_, stored - set_),
                            &LayerSet::adds_to_residual)) {
      residual.emplace(ops, files->path() / "residual", residual_.shape());
    }
    ForEachSlice(ops, AllSamples(samples()), tokens(), [&](std::span<const int64_t> slice) {
      const Block::State state = AdvanceAsStored(*block_, Load(slice), set_, stored);
      if (input) input->Write(slice.front(), state.input);
      if (residual) residual->Write(slice.front(), state.residual);
    });
    if (HasInputs()) fs::remove(input_.parts().front().path);
    stored_set_ = stored;
    if (input) input_ = input->samples();
    if (residual) residual_ = residual->samples();
    if (residual) files_.clear();
    files_.push_back(std::move(files));
  }
  set_ = set;
}

Block::State StoredStates::Load(std::span<const int64_t> samples) const {
  if (HasInputs()) return {LoadResidual(samples), LoadInput(samples), tokens()};
  return AdvanceAsStored(*block_, block_->Begin(residual_.Gather(samples), stored_set_),
                         stored_set_, set_);
}

void StoredStates::PassOn(const TensorParts& inputs,
                          const std::function<void(int64_t, const at::Tensor&)>& take) const {
  const std::vector<int64_t> all = AllSamples(samples());
  std::span<const int64_t> left = all;
  for (const StoredTensor& part : inputs.parts()) {
    ForEachSlice(block_->ops(), left.first(part.type.shape[0]), tokens(), [&](auto slice) {
      take(slice.front(),
           AdvanceAsStored(*block_, Load(slice), set_, block_->set_count()).residual);
    });
    left = left.subspan(part.type.shape[0]);
  }
}

at::Tensor StoredStates::LoadResidual(std::span<const int64_t> samples) const {
  return block_->ops().Activations(residual_.Gather(samples));
}

at::Tensor StoredStates::LoadInput(std::span<const int64_t> samples) const {
  return HasInputs() ? block_->ops().Activations(input_.Gather(samples)) : Load(samples).input;
}

}  // namespace quarry
