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

}  // namespace

at::ScalarType FastProductType() {
  const unsigned isa = dnnl_get_effective_cpu_isa();
  const unsigned needed = dnnl_cpu_isa_avx512_core_bf16;
  return (isa & needed) == needed ? at::kBFloat16 : at::kFloat;
}

void MultiplyInTask(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  TORCH_CHECK(dnnl_sgemm(a.flag(), b.flag(), c.rows, c.columns, a.columns, 1, a.data, a.stride,
                         b.data, b.stride, add ? 1 : 0, c.data, c.stride) == dnnl_success);
}

void ForEachTile(int64_t rows, int64_t columns, const std::function<void(const Tile&)>& task) {
  const int64_t height = EvenCut(rows, kTileRows);
  // With few rows, as when sampling, only the columns can keep the threads busy.
  const int64_t width = EvenCut(columns, rows <= kTileRows / 4 ? kTileColumns / 4 : kTileColumns);
  const int64_t down = CeilDiv(rows, height);
  ParallelFor(down * CeilDiv(columns, width), [&](int64_t i) {
    const int64_t row = i % down * height;
    const int64_t column = i / down * width;
    task({row, std::min(height, rows - row), column, std::min(width, columns - column)});
  });
}

void MultiplyInto(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c, bool add) {
  TORCH_CHECK(a.size(1) == b.size(0) && a.size(0) == c.size(0) && b.size(1) == c.size(1));
  if (b.scalar_type() == at::kFloat) {
    ForEachTile(c.size(0), c.size(1), [&](const Tile& tile) {
      MultiplyInTask(View(a).Rows(tile.row, tile.rows), View(b).Columns(tile.column, tile.columns),
                     tile.Of(View(c)), add);
    });
    return;
  }
  const at::Tensor narrow = a.detach().to(b.scalar_type());
  ForEachTile(c.size(0), c.size(1), [&](const Tile& tile) {
    const at::Tensor product =
        narrow.narrow(0, tile.row, tile.rows).mm(b.narrow(1, tile.column, tile.columns));
    const at::Tensor own = c.narrow(0, tile.row, tile.rows).narrow(1, tile.column, tile.columns);
    add ? own.add_(product) : own.copy_(product);
  });
}

at::Tensor Multiply(const at::Tensor& a, const at::Tensor& b) {
  at::Tensor c = a.new_empty({a.size(0), b.size(1)});
  MultiplyInto(a, b, c, /*add=*/false);
  return c;
}

}  // namespace quarry
