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
  // Gives each prediction its row of `logits`. Those and `other`, another model's or the same, are
  // on the job's device, and cover the tokens from `first`.
  static void AddRange(const at::Tensor& logits, const at::Tensor& other, int64_t first,
                       std::span<Prediction> predictions);

  int32_t best() const { return best_; }
  // Of the token that has this logit.
  double Surprise(float logit) const { return LogSum() - logit; }
  // KL(this ‖ other).
  double Divergence(const Prediction& other) const {
    return gap_ / sum_ - LogSum() + other.LogSum();
  }

 private:
  void Add(std::span<const float> logits, const float* other, int64_t first);
  // For a range whose largest logit is the largest so far.
  void Raise(float top, int64_t best);
  double LogSum() const;

  float top_ = -std::numeric_limits<float>::infinity();
  int32_t best_ = 0;
  // Σ exp(logit - top), and the same weighted by the gap to the other model's logit.
  double sum_ = 0;
  double gap_ = 0;
};

// The logit of one token at one position.
struct WantedLogit {
  int64_t position;
  int64_t token;
  float value = 0;
};

// Fills in those that lie in a range of the vocabulary, which begins at `first`.
void PickLogits(const at::Tensor& logits, int64_t first, std::span<WantedLogit> wanted);

// One model's logits for some positions at a time.
class Predictor {
 public:
  virtual ~Predictor() = default;

  // The most positions that it takes.
  virtual int64_t capacity() const = 0;
  // They count through all of the job's samples.
  virtual void Take(int64_t first, int64_t count) = 0;
  // [positions, one range of the vocabulary], on the job's device.
  virtual at::Tensor LogitsFrom(int64_t first_token) const = 0;
};

// From what leaves the last block, or the MTP block.
class Head final : public Predictor {
 public:
  // `hidden` is [samples, tokens, width]. `norm` names the norm before the head.
  Head(const JobWeights& weights, const StoredTensor& hidden, const std::string& norm);

  int64_t capacity() const override;
  void Take(int64_t first, int64_t count) override;
  void Take(std::span<const int64_t> positions);
  at::Tensor LogitsFrom(int64_t first_token) const override;

  // For the positions taken, which `wanted` counts from 0.
  std::vector<Prediction> Predict(std::span<WantedLogit> wanted = {}) const;

 private:
  const JobWeights& weights_;
  const Architecture& architecture_;
  TensorParts hidden_;
  RmsNorm norm_;
  std::optional<QuantizedLayer> quantized_;
  at::Tensor rows_;
};

}  // namespace quarry
