// What onednn.cc does, more slowly, for a build that has only libtorch.

#include <ATen/ops/_int_mm.h>
#include <ATen/ops/from_blob.h>

#include "model/cpu/matmul.h"

namespace quarry {
namespace {

template <typename T>
at::Tensor AsTensor(const MatrixView<T>& view) {
  if (view.transposed) return AsTensor(view.Transposed()).t();
  return at::from_blob(view.data, {view.rows, view.columns}, {view.stride, 1},
                       at::dtype(c10::CppTypeToScalarType<T>::value));
}

}  // namespace

at::ScalarType FastProductType() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bf16")) return at::kBFloat16;
  if (__builtin_cpu_supports("avx2") && !__builtin_cpu_supports("avx512bw")) return at::kShort;
#endif
  return at::kFloat;
}

void MultiplyInTask(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  AsTensor(c).addmm_(AsTensor(a), AsTensor(b), /*beta=*/add ? 1 : 0);
}

void MultiplyBytesInTask(const MatrixView<uint8_t>& a, const MatrixView<int8_t>& b,
                         const MatrixView<int32_t>& c) {
  const at::Tensor centred = AsTensor(a).bitwise_xor(128).contiguous().view(at::kChar);
  AsTensor(c).copy_(at::_int_mm(centred, AsTensor(b).contiguous()));
}

}  // namespace quarry
