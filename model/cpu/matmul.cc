#include "model/cpu/matmul.h"

#include <oneapi/dnnl/dnnl.h>

#include "model/cpu/parallel.h"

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

}  // namespace

void CheckDnnl(int status) {
  if (status == dnnl_out_of_memory) throw std::bad_alloc();
  TORCH_CHECK(status == dnnl_success, "oneDNN failed with status ", status);
}

at::ScalarType FastProductType() {
  const unsigned isa = dnnl_get_effective_cpu_isa();
  const unsigned needed = dnnl_cpu_isa_avx512_core_bf16;
  return (isa & needed) == needed ? at::kBFloat16 : at::kFloat;
}

void MultiplyInTask(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  CheckDnnl(dnnl_sgemm(a.flag(), b.flag(), c.rows, c.columns, a.columns, 1, a.data, a.stride,
                       b.data, b.stride, add ? 1 : 0, c.data, c.stride));
}

void ForEachTile(int64_t rows, int64_t columns, const std::function<void(const Tile&)>& task) {
  const std::vector<Tile> tiles = Tiles(rows, columns);
  ParallelFor(std::ssize(tiles), [&](int64_t i) { task(tiles[i]); });
}

void MultiplyEach(std::vector<Factors> products, bool add) {
  std::vector<std::pair<const Factors*, Tile>> tasks;
  for (Factors& product : products) {
    auto& [a, b, c] = product;
    TORCH_CHECK(a.size(1) == b.size(0) && a.size(0) == c.size(0) && b.size(1) == c.size(1));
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

}  // namespace quarry
