#include <oneapi/dnnl/dnnl.h>

#include "model/cpu/matmul.h"

namespace quarry {
namespace {

void Check(dnnl_status_t status) {
  if (status == dnnl_out_of_memory) throw std::bad_alloc();
  TORCH_CHECK(status == dnnl_success, "oneDNN failed with status ", static_cast<int>(status));
}

}  // namespace

at::ScalarType FastProductType() {
  const unsigned isa = dnnl_get_effective_cpu_isa();
  const auto has = [&](unsigned needed) { return (isa & needed) == needed; };
  if (has(dnnl_cpu_isa_avx512_core_bf16)) return at::kBFloat16;
  return has(dnnl_cpu_isa_avx2) && !has(dnnl_cpu_isa_avx512_core) ? at::kShort : at::kFloat;
}

void MultiplyInTask(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  Check(dnnl_sgemm(a.flag(), b.flag(), c.rows, c.columns, a.columns, 1, a.data, a.stride, b.data,
                   b.stride, add ? 1 : 0, c.data, c.stride));
}

void MultiplyBytesInTask(const MatrixView<uint8_t>& a, const MatrixView<int8_t>& b,
                         const MatrixView<int32_t>& c) {
  const int32_t no_offset = 0;
  Check(dnnl_gemm_u8s8s32(a.flag(), b.flag(), 'F', c.rows, c.columns, a.columns, 1, a.data,
                          a.stride, 128, b.data, b.stride, 0, 0, c.data, c.stride, &no_offset));
}

}  // namespace quarry
