#include "stages/score/head.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>

#include "model/cpu/kernels.h"
#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "stages/device.h"
#include "stages/forward/eval.h"

namespace quarry {

void Prediction::Raise(float top, int64_t best) {
  const double shrink = std::exp(double{top_} - top);
  sum_ *= shrink;
  gap_ *= shrink;
  top_ = top;
  best_ = static_cast<int32_t>(best);
}

void Prediction::Add(std::span<const float> logits, const float* other, int64_t first) {
  const RowKernels& kernels = GetRowKernels();
  if (const float top = kernels.largest(logits.data(), std::ssize(logits)); top > top_)
    Raise(top, first + (std::ranges::find(logits, top) - logits.begin()));
  float sum = 0;
  float gap = 0;
  kernels.exp_sums(logits.data(), other, top_, std::ssize(logits), &sum, &gap);
  sum_ += sum;
  gap_ += gap;
}

void Prediction::AddRange(const at::Tensor& logits, const at::Tensor& other, int64_t first,
                          std::span<Prediction> predictions) {
  if (!OnDevice()) {
    ParallelRows(logits.size(0), logits.size(1), [&, a = View(logits), b = View(other)](int64_t i) {
      predictions[i].Add(std::span(a.Row(i), a.columns), b.Row(i), first);
    });
    return;
  }
  const auto [tops, bests] = logits.max(1);
  const at::Tensor weights = logits.sub(tops.unsqueeze(1)).exp_();
  const at::Tensor gaps = logits.sub(other).mul_(weights).sum(1);
  const at::Tensor figures = at::stack({tops, bests.to(at::kFloat), weights.sum(1), gaps}, 1).cpu();
  const float* row = figures.const_data_ptr<float>();
  for (Prediction& own : predictions) {
    if (row[0] > own.top_) own.Raise(row[0], first + static_cast<int64_t>(row[1]));
    const double shrink = std::exp(double{row[0]} - own.top_);
    own.sum_ += shrink * row[2];
    own.gap_ += shrink * row[3];
    row += figures.size(1);
  }
}

double Prediction::LogSum() const { return top_ + std::log(sum_); }

void PickLogits(const at::Tensor& logits, int64_t first, std::span<WantedLogit> wanted) {
  const int64_t columns = logits.size(1);
  std::vector<WantedLogit*> here;
  std::vector<int64_t> places;
  for (WantedLogit& own : wanted) {
    if (own.token < first || own.token >= first + columns) continue;
    here.push_back(&own);
    places.push_back(own.position * columns + own.token - first);
  }
  if (here.empty()) return;
  const at::Tensor values = logits.take(at::tensor(places).to(logits.device())).cpu();
  for (size_t i = 0; i < here.size(); ++i) here[i]->value = values.const_data_ptr<float>()[i];
}

Head::Head(const JobWeights& weights, const StoredTensor& hidden, const std::string& norm)
    : weights_(weights),
      architecture_(weights.architecture()),
      hidden_(TensorParts({hidden}).Flatten()),
      norm_(architecture_, weights.loader(), norm, ExactOps()),
      quantized_(weights.Quantized(architecture_.head_layer)) {}

// The whole head is read again for each lot of positions.
int64_t Head::capacity() const { return std::max(kHeadPositions, SliceSamples(1, OnDevice())); }

void Head::Take(int64_t first, int64_t count) {
  rows_ = norm_(LoadRows(hidden_.parts().front(), first, count).unsqueeze(0));
}

void Head::Take(std::span<const int64_t> positions) {
  rows_ = norm_(hidden_.Gather(positions).unsqueeze(0));
}

at::Tensor Head::LogitsFrom(int64_t first_token) const {
  const at::Tensor head =
      quantized_ ? DequantizeForJob(*quantized_, first_token, kVocabularyRange)
                 : LoadRows(weights_.Stored(architecture_.head()), first_token, kVocabularyRange);
  return CapLogits(architecture_,
                   EvalProduct(architecture_, rows_, head.to(rows_.device()).to(at::kFloat)));
}

std::vector<Prediction> Head::Predict(std::span<WantedLogit> wanted) const {
  std::vector<Prediction> predictions(rows_.size(0));
  for (int64_t first = 0; first < architecture_.vocabulary; first += kVocabularyRange) {
    const at::Tensor logits = LogitsFrom(first);
    Prediction::AddRange(logits, logits, first, predictions);
    PickLogits(logits, first, wanted);
  }
  return predictions;
}

}  // namespace quarry
