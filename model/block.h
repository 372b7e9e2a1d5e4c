#pragma once

#include <functional>
#include <string>
#include <vector>

#include "model/architecture.h"
#include "model/ops.h"

namespace quarry {

// Gives the tensor of a checkpoint name, in any float type.
using TensorLoader = std::function<at::Tensor(const std::string& name)>;

// The keys and values that one block has seen of samples that grow a token at a time.
class KeyValueCache {
 public:
  KeyValueCache(const Architecture& architecture, int64_t samples, int64_t capacity);

  int64_t length() const { return length_; }

  // Takes in one token of each sample, and returns its attention over all so far.
  at::Tensor Attend(const at::Tensor& qkv, const Heads& heads);

 private:
  // [samples, key heads and then value heads, capacity, head width].
  at::Tensor entries_;
  int64_t length_ = 0;
};

// One decoder block: the only statement of its mathematics, for caching, tuning, sampling and eval.
// It advances one LayerSet at a time, so that a method can stop before any of them.
class Block {
 public:
  // Just before a layer set. Each tensor has one row for each token.
  struct State {
    at::Tensor residual;
    // What the set reads. Undefined after the last, when `residual` is the block's output.
    at::Tensor input;
    // Rows in each sample.
    int64_t tokens = 0;
  };

  using Product = std::function<at::Tensor(const at::Tensor& input)>;

  // Matrix products are taken in `product_type`; all else is fp32.
  Block(const Architecture& architecture, int64_t index, const TensorLoader& load, const Ops& ops,
        at::ScalarType product_type);

  // `x` is [samples, tokens, width], in any float type. With a cache it holds one new token.
  at::Tensor Forward(const at::Tensor& x, KeyValueCache* cache = nullptr) const;

  State Begin(const at::Tensor& x) const;
  // Applies the sets from `first` up to, but not including, `end`.
  State Advance(State state, int first, int end, KeyValueCache* cache = nullptr) const;

  const std::vector<LayerSet>& sets() const { return sets_; }
  int set_count() const { return static_cast<int>(sets_.size()); }

  // Replaces a set's matrix, or the whole product with it. The bias stays.
  void SetWeight(int set, const at::Tensor& weight);
  void SetProduct(int set, Product product);

 private:
  at::Tensor Attention(const at::Tensor& qkv, int64_t tokens, KeyValueCache* cache) const;
  Rotation RotationFor(int64_t first, int64_t tokens) const;

  Architecture architecture_;
  const Ops* ops_;
  at::ScalarType product_type_;
  std::vector<LayerSet> sets_;
  std::vector<Product> products_;
  std::vector<at::Tensor> biases_;
  at::Tensor attention_norm_;
  at::Tensor mlp_norm_;
  // Its tables grow to the longest sample seen.
  mutable Rotation rotation_;
};

// The layers' weights as one fp32 matrix, [set.outputs(), set.inputs].
at::Tensor LoadMatrix(const LayerSet& set, const TensorLoader& load);

}  // namespace quarry
