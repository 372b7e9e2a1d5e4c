#pragma once

#include <cstdint>
#include <map>
#include <string_view>

#include "base/monitor.h"
#include "model/block.h"
#include "model/tensor_io.h"
#include "quant/grid.h"
#include "quant/quantized_matrix.h"

namespace quarry {

// One block to quantize.
struct TuningProblem {
  Architecture architecture;
  int64_t block = 0;
  TensorLoader load;
  at::ScalarType product_type = at::kFloat;
  // By index of LayerSet. The other sets stay in float.
  std::map<int, Grid> grids;

  // For methods that need data, each [samples, tokens, width]: what enters the block in its chain,
  // and what enters and leaves it in the source model.
  TensorParts hidden;
  TensorParts clean;
  TensorParts target;

  // If set, a method that takes no steps hands it what leaves the quantized block, as
  // AdvanceAsStored computes it, a slice at a time.
  std::function<void(int64_t first_sample, const at::Tensor& rows)> pass_on;

  int64_t iterations = 0;
  int64_t batch_size = 0;
  uint64_t seed = 0;
};

// A method gives the same result whether or not it went on from a saved state.
QuantizedSets Quantize(std::string_view method, const TuningProblem& problem, Monitor& monitor);

}  // namespace quarry
