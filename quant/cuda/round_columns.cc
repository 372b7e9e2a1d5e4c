#include "quant/cuda/round_columns.h"

#include "quant/cuda/kernels.h"

namespace quarry {

QuantizedMatrix RoundColumns(const at::Tensor& weight, const at::Tensor& source, const Grid& grid,
                             const Factor& factor, std::span<const Shares> candidates,
                             bool searched) {
  const int64_t rows = weight.size(0);
  const int64_t width = weight.size(1);
  cuda::Candidates tried{static_cast<int>(candidates.size())};
  std::ranges::copy(candidates, tried.shares);
  QuantizedMatrix result = EmptyMatrix(weight, grid);
  const at::Tensor weights = weight.index_select(1, factor.order()).contiguous();
  const at::Tensor values = weights.clone();
  const at::Tensor stays_zero =
      InGroups(source, grid.group_size).any(2).logical_not_().contiguous();
  const at::Tensor grids = weight.new_empty({result.scales.numel(), sizeof(GroupGrid)}, at::kByte);
  const at::Tensor errors = weight.new_empty({rows * cuda::kLongestRun});
  const cuda::Solving solving{.grid = grid,
                              .rows = rows,
                              .width = width,
                              .weights = weights.const_data_ptr<float>(),
                              .values = values.const_data_ptr<float>(),
                              .order = factor.order().const_data_ptr<int64_t>(),
                              .feedback = factor.feedback().const_data_ptr<float>(),
                              .importance = factor.importance().const_data_ptr<float>(),
                              .stays_zero = stays_zero.const_data_ptr<bool>(),
                              .grids = static_cast<GroupGrid*>(grids.data_ptr()),
                              .errors = errors.data_ptr<float>(),
                              .codes = result.codes.data_ptr<uint8_t>()};
  if (!searched) {
    const at::Tensor unordered = weight.contiguous();
    const at::Tensor importance = factor.importance().index_select(0, factor.order().argsort());
    cuda::Solving plain = solving;
    plain.values = unordered.const_data_ptr<float>();
    plain.importance = importance.const_data_ptr<float>();
    cuda::ChooseGrids(plain, tried);
    tried.count = 0;
  }

  // Only a short group needs finding, and that waits for the device.
  const at::Tensor order =
      searched && width % grid.group_size != 0 ? factor.order().cpu() : at::Tensor();
  for (int64_t first = 0, end = 0; first < width; first = end) {
    const int64_t group = order.defined() ? order[first].item<int64_t>() / grid.group_size : 0;
    end = std::min(width, first + (searched ? grid.GroupSize(group, width) : cuda::kLongestRun));
    cuda::RoundRun(solving, first, static_cast<int>(end - first), tried);
    if (end == width) break;
    values.slice(1, end).addmm_(errors.narrow(0, 0, rows * (end - first)).view({rows, -1}),
                                factor.feedback().slice(0, end).slice(1, first, end).t());
  }
  cuda::EncodeGrids(grid, solving.grids, result.scales.numel(), result.scales.data_ptr<float>(),
                    result.zeros.data_ptr<uint8_t>());
  return result;
}

}  // namespace quarry
