#pragma once

#include <cstdint>
#include <map>
#include <string_view>

#include "base/monitor.h"
#include "model/block.h"
#include "model/safetensors.h"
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
  StoredTensor hidden;
  StoredTensor clean;
  StoredTensor target;

  int64_t iterations = 0;
  int64_t batch_size = 0;
  uint64_t seed = 0;
};

// By index of LayerSet.
using QuantizedSets = std::map<int, QuantizedMatrix>;

// A method gives the same result whether or not it went on from a saved state.
QuantizedSets Quantize(std::string_view method, const TuningProblem& problem, Monitor& monitor);

}  // namespace quarry
