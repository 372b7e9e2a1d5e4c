#pragma once

#include <limits>
#include <optional>
#include <span>

#include "model/ends.h"
#include "model/sizes.h"
#include "model/tensor_io.h"
#include "stages/job_weights.h"

namespace quarry {

// What is needed of one position's logits, gathered a range of the vocabulary at a time.
class Prediction {
 public:
  // `logits` and `other`, another model's or the same, cover the tokens from `first`.
  void Add(std::span<const float> logits, const float* other, int64_t first);

  int32_t best() const { return best_; }
  // Of the token that has this logit.
  double Surprise(float logit) const { return LogSum() - logit; }
  // KL(this ‖ other).
  double Divergence(const Prediction& other) const {
    return gap_ / sum_ - LogSum() + other.LogSum();
  }

 private:
  double LogSum() const;

  float top_ = -std::numeric_limits<float>::infinity();
  int32_t best_ = 0;
  // Σ exp(logit - top), and the same weighted by the gap to the other model's logit.
  double sum_ = 0;
  double gap_ = 0;
};

// One model's logits for some positions at a time.
class Predictor {
 public:
  virtual ~Predictor() = default;

  // The most positions that it takes.
  virtual int64_t capacity() const = 0;
  // They count through all of the job's samples.
  virtual void Take(int64_t first, int64_t count) = 0;
  // [positions, one range of the vocabulary].
  virtual at::Tensor LogitsFrom(int64_t first_token) const = 0;
};

// From what leaves the last block, or the MTP block.
class Head final : public Predictor {
 public:
  // `hidden` is [samples, tokens, width]. `norm` names the norm before the head.
  Head(const JobWeights& weights, const StoredTensor& hidden, const std::string& norm);

  int64_t capacity() const override { return kHeadPositions; }
  void Take(int64_t first, int64_t count) override;
  void Take(std::span<const int64_t> positions);
  at::Tensor LogitsFrom(int64_t first_token) const override;

  // For the positions taken. `visit(position, logits, first token)` is shown each range, on any
  // thread.
  using Visit = std::function<void(int64_t, std::span<const float>, int64_t)>;
  std::vector<Prediction> Predict(const Visit& visit = nullptr) const;

 private:
  const JobWeights& weights_;
  const Architecture& architecture_;
  TensorParts hidden_;
  RmsNorm norm_;
  std::optional<QuantizedLayer> quantized_;
  at::Tensor rows_;
};

}  // namespace quarry
