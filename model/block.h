#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "model/mixers.h"

namespace quarry {

class TokenTree;

// A chain of layer sets on the residual stream: a whole block, its first half, or one expert. The
// only statement of their mathematics, for caching, tuning, sampling and eval. It advances one set
// at a time, so that a method can stop before any of them.
class Block {
 public:
  // Just before a layer set. Each tensor has one row for each token.
  struct State {
    at::Tensor residual;
    // What the set reads. Undefined after the last, when `residual` is the block's output.
    at::Tensor input;
    // Rows in each sample.
    int64_t tokens = 0;
    // If set, it says instead which rows each one sees.
    const TokenTree* tree = nullptr;
  };

  using Product = std::function<at::Tensor(const at::Tensor& input)>;

  // Matrix products are taken in `product_type`; all else as `ops` takes it. Inputs and weights may
  // lie on any device, and results lie on that of `ops`.
  Block(const Architecture& architecture, const Unit& unit, const TensorLoader& load,
        const Ops& ops, at::ScalarType product_type);

  // `x` is [samples, tokens, width], in any float type. With a cache it holds one new token.
  at::Tensor Forward(const at::Tensor& x, MixerCache* cache = nullptr) const;
  // `x` is [the tree's rows, 1, width].
  at::Tensor Forward(const at::Tensor& x, const TokenTree& tree) const;

  // `x` is the residual stream before `set`, which must read it through a norm.
  State Begin(const at::Tensor& x, int set = 0) const;
  // Applies the sets from `first` up to, but not including, `end`.
  State Advance(State state, int first, int end, MixerCache* cache = nullptr) const;

  const Ops& ops() const { return *ops_; }
  const std::vector<LayerSet>& sets() const { return sets_; }
  int set_count() const { return static_cast<int>(sets_.size()); }

  // Replaces a set's matrix, or the whole product with it. The bias stays.
  void SetWeight(int set, const at::Tensor& weight);
  void SetProduct(int set, Product product);
  // Prepares the matrices for many products of few rows each, which then have no gradient.
  void PrepareSampling();
  // Has `multiply(input, matrix)` take the product of each set that has a matrix.
  void MultiplyWith(
      const std::function<at::Tensor(const at::Tensor&, const at::Tensor&)>& multiply);

 private:
  // A set's weights. Tensors that it does not have are undefined.
  struct Loaded {
    Product product;
    at::Tensor matrix;
    at::Tensor bias;
    at::Tensor norm_before;
    at::Tensor norm_after;
  };

  const Ops* ops_;
  at::ScalarType product_type_;
  float epsilon_;
  Activation activation_;
  std::vector<LayerSet> sets_;
  std::vector<Loaded> loaded_;
  std::shared_ptr<Mixer> mixer_;
};

// The product with `weight` for sampling, where reading the weights takes most of the time.
Block::Product SamplingProduct(const at::Tensor& weight, const Ops& ops,
                               at::ScalarType product_type);

}  // namespace quarry
