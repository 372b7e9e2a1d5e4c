#pragma once

#include <map>
#include <vector>

#include "model/ops.h"
#include "model/weights.h"

namespace quarry {

// Which tokens go to which experts.
struct Routing {
  // For each expert, the shared one last: the rows that it takes, rising, and their weights.
  std::vector<at::Tensor> rows;
  std::vector<at::Tensor> weights;
};

// The second half of a block with experts.
class Mixture {
 public:
  // Experts are loaded through `load` as they are needed, a group at a time. They are let go again
  // unless it is to `keep` them, or a device has room to spare.
  Mixture(Architecture architecture, int64_t block, TensorLoader load, const Ops& ops,
          at::ScalarType product_type, bool keep = false);

  // `x` is [samples, tokens, width], in any float type. The result is fp32.
  at::Tensor Forward(const at::Tensor& x);
  Routing Route(const at::Tensor& x) const;

 private:
  at::Tensor Normalize(const at::Tensor& x) const;
  Routing RouteNormed(const at::Tensor& normed) const;
  // Adds the weighted outputs of some experts of one width to `sum`.
  void Apply(const std::vector<int64_t>& group, const Routing& routing, const at::Tensor& normed,
             const at::Tensor& sum);
  at::Tensor Weight(int64_t expert, int set);

  Architecture architecture_;
  int64_t block_;
  TensorLoader load_;
  const Ops* ops_;
  at::ScalarType product_type_;
  bool keep_;
  at::Tensor norm_;
  at::Tensor gates_;
  std::map<std::pair<int64_t, int>, at::Tensor> kept_;
};

}  // namespace quarry
