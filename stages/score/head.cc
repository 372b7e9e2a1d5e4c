#include "stages/score/head.h"

#include <algorithm>
#include <cmath>

#include "model/cpu/kernels.h"
#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "quant/quantized_matrix.h"
#include "stages/forward/eval.h"

namespace quarry {

void Prediction::Add(std::span<const float> logits, const float* other, int64_t first) {
  const RowKernels& kernels = GetRowKernels();
  if (const float top = kernels.largest(logits.data(), std::ssize(logits)); top > top_) {
    const double shrink = std::exp(double{top_} - top);
    sum_ *= shrink;
    gap_ *= shrink;
    top_ = top;
    best_ = static_cast<int32_t>(first + (std::ranges::find(logits, top) - logits.begin()));
  }
  float sum = 0;
  float gap = 0;
  kernels.exp_sums(logits.data(), other, top_, std::ssize(logits), &sum, &gap);
  sum_ += sum;
  gap_ += gap;
}

double Prediction::LogSum() const { return top_ + std::log(sum_); }

Head::Head(const JobWeights& weights, const StoredTensor& hidden, const std::string& norm)
    : weights_(weights),
      architecture_(weights.architecture()),
      hidden_(TensorParts({hidden}).Flatten()),
      norm_(architecture_, weights.loader(), norm),
      quantized_(weights.Quantized(architecture_.head_layer)) {}

void Head::Take(int64_t first, int64_t count) {
  rows_ = norm_(LoadRows(hidden_.parts().front(), first, count).unsqueeze(0));
}

void Head::Take(std::span<const int64_t> positions) {
  rows_ = norm_(hidden_.Gather(positions).unsqueeze(0));
}

at::Tensor Head::LogitsFrom(int64_t first_token) const {
  const at::Tensor head =
      quantized_ ? DequantizeRows(*quantized_, first_token, kVocabularyRange)
                 : LoadRows(weights_.Stored(architecture_.head()), first_token, kVocabularyRange);
  return CapLogits(architecture_, EvalProduct(architecture_, rows_, head.to(at::kFloat)));
}

std::vector<Prediction> Head::Predict(const Visit& visit) const {
  std::vector<Prediction> predictions(rows_.size(0));
  for (int64_t first = 0; first < architecture_.vocabulary; first += kVocabularyRange) {
    const at::Tensor logits = LogitsFrom(first);
    ParallelRows(logits.size(0), logits.size(1), [&, all = View(logits)](int64_t i) {
      const std::span<const float> own(all.Row(i), all.columns);
      predictions[i].Add(own, own.data(), first);
      if (visit) visit(i, own, first);
    });
  }
  return predictions;
}

}  // namespace quarry
