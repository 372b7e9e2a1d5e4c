#include "model/cpu/matmul.h"

#include <ATen/Parallel.h>

#include <cmath>
#include <cstdlib>
#include <memory>

#include "model/cpu/kernels.h"
#include "model/cpu/parallel.h"
#include "model/cpu/short_operand.h"

namespace quarry {
namespace {

// Each tile packs its operands anew, so smaller ones would cost more than they gain in balance.
constexpr int64_t kTileRows = 512;
constexpr int64_t kTileColumns = 576;

int64_t EvenCut(int64_t size, int64_t limit) {
  constexpr int64_t kAlign = 16;
  return CeilDiv(CeilDiv(size, CeilDiv(size, limit)), kAlign) * kAlign;
}

std::vector<Tile> Tiles(int64_t rows, int64_t columns) {
  const int64_t height = EvenCut(rows, kTileRows);
  // With few rows, as when sampling, only the columns can keep the threads busy.
  const int64_t width = EvenCut(columns, rows <= kTileRows / 4 ? kTileColumns / 4 : kTileColumns);
  std::vector<Tile> tiles;
  for (int64_t column = 0; column < columns; column += width) {
    for (int64_t row = 0; row < rows; row += height) {
      tiles.push_back(
          {row, std::min(height, rows - row), column, std::min(width, columns - column)});
    }
  }
  return tiles;
}

void MultiplyTile(const Factors& factors, const Tile& tile, bool add) {
  const auto& [a, b, c] = factors;
  if (b.scalar_type() == at::kFloat) {
    MultiplyInTask(View(a).Rows(tile.row, tile.rows), View(b).Columns(tile.column, tile.columns),
                   tile.Of(View(c)), add);
    return;
  }
  const at::Tensor product =
      a.narrow(0, tile.row, tile.rows).mm(b.narrow(1, tile.column, tile.columns));
  const at::Tensor own = c.narrow(0, tile.row, tile.rows).narrow(1, tile.column, tile.columns);
  add ? own.add_(product) : own.copy_(product);
}

// `factors` is empty, or has one for each column of x and then their inverses.
at::Tensor RoundAndMultiply(const at::Tensor& x, const at::Tensor& weight,
                            const std::vector<float>& factors) {
  constexpr int64_t kLeastRows = 96;
  const Matrix a = View(x);
  const Matrix b = View(weight);
  if (a.rows < kLeastRows) return Multiply(x, weight.t());

  const int64_t depth = EvenCut(a.columns, kShortDepth);
  const int64_t runs = CeilDiv(a.columns, depth);
  const auto size = [&](int64_t run) { return std::min(depth, a.columns - run * depth); };
  const auto factors_from = [&](int64_t first) {
    return factors.empty() ? nullptr : &factors[first];
  };
  const auto shorts = ToShortRuns(a, factors_from(0), depth);

  // The last panels are shared by rows, so that threads end together. No result depends on that.
  const int64_t threads = at::get_num_threads();
  const int64_t panels = CeilDiv(b.rows, kShortColumns);
  const int64_t whole = panels - panels % threads;
  const int64_t shares = whole == panels ? 1 : threads / (panels - whole);
  at::Tensor y = x.new_empty({a.rows, b.rows});
  ParallelFor(whole + (panels - whole) * shares, [&, c = View(y)](int64_t task) {
    const auto [shared, share] = std::div(std::max<int64_t>(0, task - whole), shares);
    const int64_t column = (std::min(task, whole) + shared) * kShortColumns;
    const int64_t columns = std::min(kShortColumns, b.rows - column);
    const int64_t first = share * a.rows / shares;
    const int64_t end = task < whole ? a.rows : (share + 1) * a.rows / shares;
    ShortPanel panel;
    for (int64_t run = 0; run < runs; ++run) {
      ToPanel(b.Row(column) + run * depth, b.stride, columns, factors_from(a.columns + run * depth),
              size(run), panel);
      MultiplyShorts(std::span(&shorts[run * a.rows + first], end - first), panel, columns,
                     c.Row(first) + column, c.stride, run > 0);
    }
  });
  return y;
}

// A product's error goes with the lengths of both rows, so it is least if the few large channels of
// x hand half of their excess to the weights. A sample of the rows shows which they are.
std::vector<float> Balance(const Matrix& x) {
  constexpr int64_t kSample = 32;
  // Keeps a channel that the sample finds silent from being made large.
  constexpr float kFloor = 0.1F;
  const RowKernels& kernels = GetRowKernels();
  std::vector<float> factors(2 * x.columns, kFloor * kSample / static_cast<float>(x.columns));
  for (int64_t i = 0; i < kSample; ++i) {
    const float* row = x.Row((2 * i + 1) * x.rows / (2 * kSample));
    const float share = 1 / (kernels.dot(row, row, x.columns) + 1e-30F);
#pragma omp simd
    for (int64_t j = 0; j < x.columns; ++j) factors[j] += row[j] * row[j] * share;
  }
  for (int64_t j = 0; j < x.columns; ++j) {
    factors[x.columns + j] = std::sqrt(std::sqrt(factors[j]));
    factors[j] = 1 / factors[x.columns + j];
  }
  return factors;
}

}  // namespace

void ForEachTile(int64_t rows, int64_t columns, const std::function<void(const Tile&)>& task) {
  const std::vector<Tile> tiles = Tiles(rows, columns);
  ParallelFor(std::ssize(tiles), [&](int64_t i) { task(tiles[i]); });
}

void MultiplyEach(std::vector<Factors> products, bool add) {
  std::vector<std::pair<const Factors*, Tile>> tasks;
  for (Factors& product : products) {
    auto& [a, b, c] = product;
    TORCH_CHECK(a.size(1) == b.size(0) && a.size(0) == c.size(0) && b.size(1) == c.size(1));
    TORCH_CHECK(b.is_floating_point());
    a = a.detach().to(b.scalar_type());
    for (const Tile& tile : Tiles(c.size(0), c.size(1))) tasks.emplace_back(&product, tile);
  }
  ParallelFor(std::ssize(tasks),
              [&](int64_t i) { MultiplyTile(*tasks[i].first, tasks[i].second, add); });
}

void MultiplyInto(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c, bool add) {
  MultiplyEach({{a, b, c}}, add);
}

at::Tensor Multiply(const at::Tensor& a, const at::Tensor& b) {
  at::Tensor c = a.new_empty({a.size(0), b.size(1)});
  MultiplyInto(a, b, c, /*add=*/false);
  return c;
}

at::Tensor MultiplyInShorts(const at::Tensor& x, const at::Tensor& weight) {
  return RoundAndMultiply(x, weight, {});
}

at::Tensor MultiplyInFineShorts(const at::Tensor& x, const at::Tensor& weight) {
  return RoundAndMultiply(x, weight, Balance(View(x)));
}

}  // namespace quarry
