#include "quant/stored_states.h"

#include <numeric>

#include "model/sizes.h"

namespace quarry {

Block::State AdvanceAsStored(const Block& block, Block::State state, int first, int end) {
  const auto round = [](const at::Tensor& x) { return x.to(kStoredType).to(at::kFloat); };
  for (int set = first; set < end; ++set) {
    if (set > first) state = {round(state.residual), round(state.input), state.tokens};
    state = block.Advance(std::move(state), set, set + 1);
  }
  return state;
}

StoredStates::StoredStates(const Block& block, TensorParts inputs)
    : block_(&block), residual_(std::move(inputs)) {}

void StoredStates::AdvanceTo(int set, const fs::path& folder) {
  if (set == set_) return;
  auto files = std::make_unique<TempFolder>(folder);
  const TensorFile input(files->path() / "input", "input", kStoredType,
                         {samples(), tokens(), block_->sets()[set].inputs});
  std::optional<TensorFile> residual;
  if (std::ranges::any_of(std::span(block_->sets()).subspan(set_, set - set_),
                          &LayerSet::adds_to_residual)) {
    residual.emplace(files->path() / "residual", "residual", kStoredType, residual_.shape());
  }
  ForEachSlice(AllSamples(samples()), tokens(), [&](std::span<const int64_t> slice) {
    const Block::State state = AdvanceAsStored(*block_, Load(slice), set_, set);
    input.WriteRows(slice.front(), state.input);
    if (residual) residual->WriteRows(slice.front(), state.residual);
  });
  if (set_ > 0) fs::remove(input_.parts().front().path);
  set_ = set;
  input_ = TensorParts({input.stored()});
  if (residual) residual_ = TensorParts({residual->stored()});
  if (residual) files_.clear();
  files_.push_back(std::move(files));
}

Block::State StoredStates::Load(std::span<const int64_t> samples) const {
  if (set_ == 0) return block_->Begin(residual_.Gather(samples));
  return {LoadResidual(samples), LoadInput(samples), tokens()};
}

at::Tensor StoredStates::LoadResidual(std::span<const int64_t> samples) const {
  return residual_.Gather(samples).flatten(0, 1).to(at::kFloat);
}

at::Tensor StoredStates::LoadInput(std::span<const int64_t> samples) const {
  if (set_ == 0) return Load(samples).input;
  return input_.Gather(samples).flatten(0, 1).to(at::kFloat);
}

void ForEachSlice(std::span<const int64_t> samples, int64_t tokens,
                  const std::function<void(std::span<const int64_t>)>& visit) {
  const size_t size = SliceSamples(tokens);
  for (size_t first = 0; first < samples.size(); first += size) {
    visit(samples.subspan(first, std::min(size, samples.size() - first)));
  }
}

std::vector<int64_t> AllSamples(int64_t count) {
  std::vector<int64_t> samples(count);
  std::iota(samples.begin(), samples.end(), 0);
  return samples;
}

}  // namespace quarry
