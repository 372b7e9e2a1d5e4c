#include "quant/stored_states.h"

#include <numeric>

namespace quarry {

StoredStates::StoredStates(const Block& block, StoredTensor inputs)
    : block_(&block), residual_(std::move(inputs)) {}

void StoredStates::AdvanceTo(int set, const fs::path& folder) {
  if (set == set_) return;
  auto files = std::make_unique<TempFolder>(folder);
  const TensorFile residual(files->path() / "residual", "residual", at::kBFloat16,
                            residual_.type.shape);
  const TensorFile input(files->path() / "input", "input", at::kBFloat16,
                         {samples(), tokens(), block_->sets()[set].inputs});
  ForEachSlice(AllSamples(samples()), tokens(), [&](std::span<const int64_t> slice) {
    const Block::State state = block_->Advance(Load(slice), set_, set);
    residual.WriteRows(slice.front(), state.residual);
    input.WriteRows(slice.front(), state.input);
  });
  set_ = set;
  residual_ = residual.stored();
  input_ = input.stored();
  files_ = std::move(files);
}

Block::State StoredStates::Load(std::span<const int64_t> samples) const {
  const at::Tensor residual = GatherRows(residual_, samples);
  if (set_ == 0) return block_->Begin(residual);
  return {residual.flatten(0, 1).to(at::kFloat),
          GatherRows(input_, samples).flatten(0, 1).to(at::kFloat), tokens()};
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
