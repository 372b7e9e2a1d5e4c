#include "model/token_tree.h"

#include <ATen/ops/tensor.h>

#include <algorithm>

#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "model/sizes.h"

namespace quarry {
namespace {

// Lengths are rounded up to this, so that few batches hold all.
constexpr int64_t kLengthStep = 8;

at::Tensor Repeat(const at::Tensor& x, const std::vector<int32_t>& rows) {
  if (!x.is_cpu()) return x.index_select(0, at::tensor(rows).to(x.device()));
  at::Tensor y = x.new_empty({std::ssize(rows), x.size(1)});
  ParallelRows(y.size(0), y.size(1), [&, from = View(x), to = View(y)](int64_t i) {
    std::copy_n(from.Row(rows[i]), from.columns, to.Row(i));
  });
  return y;
}

// Leaves out the rows whose place is -1.
void Place(const at::Tensor& x, const std::vector<int32_t>& places, const at::Tensor& y) {
  if (!x.is_cpu()) {
    const at::Tensor all = at::tensor(places).to(x.device(), at::kLong);
    const at::Tensor rows = all.ge(0).nonzero().flatten();
    y.index_copy_(0, all.index_select(0, rows), x.index_select(0, rows));
    return;
  }
  ParallelRows(x.size(0), x.size(1), [&, from = View(x), to = View(y)](int64_t i) {
    if (places[i] >= 0) std::copy_n(from.Row(i), to.columns, to.Row(places[i]));
  });
}

}  // namespace

TokenTree::TokenTree(std::span<const int32_t> parents) {
  std::vector<int64_t> lengths(parents.size());
  std::vector<bool> is_parent(parents.size());
  for (size_t row = 0; row < parents.size(); ++row) {
    lengths[row] = parents[row] < 0 ? 1 : lengths[parents[row]] + 1;
    if (parents[row] >= 0) is_parent[parents[row]] = true;
  }
  std::vector<int32_t> leaves;
  for (int32_t row = 0; row < std::ssize(parents); ++row) {
    if (!is_parent[row]) leaves.push_back(row);
  }
  std::ranges::stable_sort(leaves, {}, [&](int32_t leaf) { return lengths[leaf]; });

  std::vector<bool> has_result(parents.size());
  for (const int32_t leaf : leaves) {
    const int64_t tokens = CeilDiv(lengths[leaf], kLengthStep) * kLengthStep;
    if (batches_.empty() || batches_.back().tokens != tokens ||
        std::ssize(batches_.back().from) == tokens * SliceSamples(tokens)) {
      batches_.push_back({.tokens = tokens});
    }
    Batch& batch = batches_.back();
    const size_t start = batch.from.size();
    batch.from.resize(start + tokens, leaf);
    batch.to.resize(start + tokens, -1);
    for (int32_t row = leaf; row >= 0; row = parents[row]) {
      batch.from[start + lengths[row] - 1] = row;
      if (!has_result[row]) batch.to[start + lengths[row] - 1] = row;
      has_result[row] = true;
    }
  }
}

at::Tensor TokenTree::Mix(Mixer& mixer, const at::Tensor& input,
                          const at::Tensor& projected) const {
  at::Tensor result;
  for (const Batch& batch : batches_) {
    const at::Tensor mixed =
        mixer.Mix(Repeat(input, batch.from), Repeat(projected, batch.from), batch.tokens, nullptr);
    if (!result.defined()) result = mixed.new_empty({input.size(0), mixed.size(1)});
    Place(mixed, batch.to, result);
  }
  return result;
}

}  // namespace quarry
