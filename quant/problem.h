#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "base/monitor.h"
#include "model/block.h"
#include "model/tensor_io.h"
#include "quant/backend.h"
#include "quant/quantized_matrix.h"

namespace quarry {

// One unit to quantize.
struct TuningProblem {
  Architecture architecture;
  Unit unit;
  TensorLoader load;
  // Some rows of the same tensors, as LoadRows gives them. Threads may call it at once.
  std::function<at::Tensor(const std::string& name, int64_t first, int64_t count)> load_rows;
  const Backend* backend = &CpuBackend();
  at::ScalarType product_type = at::kFloat;
  // By index of LayerSet. The other sets stay in float.
  std::map<int, Grid> grids;

  // For methods that need data, each [samples, tokens, width]: what enters the unit in its chain,
  // and what enters and leaves it in the source model. Experts and the head need only the first.
  TensorParts hidden;
  TensorParts clean;
  TensorParts target;

  // If set, any method but `refit` with steps hands it what leaves the quantized Block, as
  // AdvanceAsStored computes it, a slice of one of `hidden`'s parts at a time.
  std::function<void(int64_t first_sample, const at::Tensor& rows)> pass_on;

  int64_t iterations = 0;
  int64_t batch_size = 0;
  uint64_t seed = 0;

  const Ops& ops() const { return backend->ops(); }
  Block MakeBlock() const { return {architecture, unit, load, ops(), product_type}; }

  // The name of a layer's weight in the source. A tied head's is the embedding.
  std::string WeightName(const Layer& layer) const {
    return unit.span == Unit::kHead ? architecture.head() : layer.name + ".weight";
  }
};

}  // namespace quarry
