// Within a chunk, with S the state before it, G the running sum of the log decays, and
// Γ[t, s] = exp(G[t] - G[s]) for s <= t:
//
//   R  = V - diag(exp G) K S                        what the state lacks of each value
//   Δ  = (I + diag(β) (K Kᵀ ⊙ Γ, below the diagonal))⁻¹ diag(β) R     what each token writes
//   O  = diag(exp G) Q S + (Q Kᵀ ⊙ Γ) Δ
//   S' = exp(G[last]) S + Kᵀ diag(Γ[last]) Δ

#include "model/cpu/delta.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "model/autograd.h"
#include "model/cpu/kernels.h"
#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"

namespace quarry {
namespace {

// Smaller decays count as zero: their products would be subnormal, and those are very slow.
float Flush(float decay) { return decay < 1e-12F ? 0 : decay; }
float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float Softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

void AddScaled(const float* x, float factor, int64_t size, float* y) {
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) y[i] += factor * x[i];
}

// What both passes share.
struct Pass {
  int64_t samples() const { return x.size(0) / delta.tokens; }
  int64_t tasks() const { return samples() * delta.shape.key_heads; }
  int64_t chunks() const { return CeilDiv(delta.tokens, kDeltaChunk); }

  at::Tensor x;
  Delta delta;
  // If a backward pass is to follow: the state before each chunk, by sample and value head.
  at::Tensor kept;
};

// One key head of one sample, with the value heads that share it.
class Task {
 public:
  Task(const Pass& pass, int64_t index)
      : pass_(pass),
        shape_(pass.delta.shape),
        group_(shape_.value_heads / shape_.key_heads),
        sample_(index / shape_.key_heads),
        key_head_(index % shape_.key_heads),
        x_(View(pass.x)),
        query_norm_(shape_.key_width, 1 / static_cast<float>(shape_.key_width)),
        key_norm_(shape_.key_width, 1 / std::sqrt(static_cast<float>(shape_.key_width))) {}

  void Forward(const Matrix& output) {
    std::vector<float> fresh(pass_.delta.states.defined() ? 0 : group_ * StateSize());
    float* states = fresh.empty()
                        ? pass_.delta.states.data_ptr<float>() + FirstState() * StateSize()
                        : fresh.data();
    for (int64_t chunk = 0; chunk < pass_.chunks(); ++chunk) {
      BeginChunk(chunk);
      for (int64_t i = 0; i < group_; ++i) {
        const Matrix state = AsState(states + i * StateSize());
        if (pass_.kept.defined()) std::copy_n(state.data, StateSize(), Kept(i, chunk).data);
        BeginHead(i, state);
        const Matrix own = Rows(output).Columns(head_ * shape_.value_width, shape_.value_width);
        MultiplyInTask(Scaled(queries_, since_start_.data()), state, own);
        MultiplyInTask(reads_, writes_, own, /*add=*/true);
        kernels_.multiply(state.data, since_start_[size_ - 1], StateSize(), state.data);
        MultiplyInTask(keys_.Transposed(), Scaled(writes_, until_end()), state, /*add=*/true);
      }
    }
  }

  void Backward(const Matrix& output_gradient, const Matrix& gradient) {
    std::vector<float> d_states(group_ * StateSize());
    for (int64_t chunk = pass_.chunks() - 1; chunk >= 0; --chunk) {
      BeginChunk(chunk);
      const Sums sums{Zeros(shape_.key_width), Zeros(shape_.key_width), Zeros(size_), Zeros(size_)};
      for (int64_t i = 0; i < group_; ++i) {
        BeginHead(i, Kept(i, chunk));
        HeadGradient(Rows(output_gradient).Columns(head_ * shape_.value_width, shape_.value_width),
                     Kept(i, chunk), AsState(&d_states[i * StateSize()]), sums, Rows(gradient));
      }
      MultiplyInTask(sums.query_keys, keys_, sums.queries, /*add=*/true);
      MultiplyInTask(sums.query_keys.Transposed(), queries_, sums.keys, /*add=*/true);
      MultiplyInTask(sums.key_keys, keys_, sums.keys, /*add=*/true);
      for (int64_t t = 0; t < size_; ++t) {
        const auto undo_norm = [&](int64_t at, const std::vector<float>& norm, const Matrix& sum) {
          kernels_.norm_gradient(Rows(x_).Row(t) + at, norm.data(), Epsilon(), sum.Row(t),
                                 shape_.key_width, Rows(gradient).Row(t) + at);
        };
        undo_norm(QueryColumn(), query_norm_, sums.queries);
        undo_norm(KeyColumn(), key_norm_, sums.keys);
      }
    }
  }

 private:
  using PerToken = std::array<float, kDeltaChunk>;

  // A chunk's gradients, summed over the value heads: of Q, K, Q Kᵀ and K Kᵀ.
  struct Sums {
    Matrix queries;
    Matrix keys;
    Matrix query_keys;
    Matrix key_keys;
  };

  void BeginChunk(int64_t chunk) {
    first_row_ = sample_ * pass_.delta.tokens + chunk * kDeltaChunk;
    size_ = std::min(kDeltaChunk, pass_.delta.tokens - chunk * kDeltaChunk);
    borrowed_ = 0;
    queries_ = Borrow(shape_.key_width);
    keys_ = Borrow(shape_.key_width);
    for (int64_t t = 0; t < size_; ++t) {
      const float* row = Rows(x_).Row(t);
      kernels_.norm(row + QueryColumn(), query_norm_.data(), Epsilon(), shape_.key_width,
                    queries_.Row(t));
      kernels_.norm(row + KeyColumn(), key_norm_.data(), Epsilon(), shape_.key_width, keys_.Row(t));
    }
    query_keys_ = Product(queries_, keys_.Transposed());
    key_keys_ = Product(keys_, keys_.Transposed());
  }

  // Works out a value head's chunk as far as Δ.
  void BeginHead(int64_t member, const Matrix& state) {
    if (member == 0) chunk_borrowed_ = borrowed_;
    borrowed_ = chunk_borrowed_;
    head_ = key_head_ * group_ + member;
    decays_ = Zeros(size_);
    reads_ = Zeros(size_);
    inverse_ = Zeros(size_);
    for (int64_t t = 0; t < size_; ++t) {
      const float decay = std::exp(-Rate() * Softplus(DecayInput(t)));
      strengths_[t] = Sigmoid(Rows(x_).Row(t)[StrengthColumn()]);
      since_start_[t] = Flush(t == 0 ? decay : decay * since_start_[t - 1]);
      decays_.Row(t)[t] = inverse_.Row(t)[t] = 1;
      for (int64_t s = 0; s < t; ++s) {
        decays_.Row(t)[s] = Flush(decay * decays_.Row(t - 1)[s]);
        AddScaled(inverse_.Row(s), -strengths_[t] * key_keys_.Row(t)[s], s + 1, inverse_.Row(t));
      }
    }
    // Γ is a change of scale for each token, so it can be applied after inverting.
    for (int64_t t = 0; t < size_; ++t) {
#pragma omp simd
      for (int64_t s = 0; s <= t; ++s) {
        inverse_.Row(t)[s] *= decays_.Row(t)[s];
        reads_.Row(t)[s] = query_keys_.Row(t)[s] * decays_.Row(t)[s];
      }
    }
    lacks_ = Product(keys_, state);
    for (int64_t t = 0; t < size_; ++t) {
      kernels_.multiply(lacks_.Row(t), -since_start_[t], lacks_.columns, lacks_.Row(t));
      AddScaled(Rows(x_).Row(t) + ValueColumn(), 1, lacks_.columns, lacks_.Row(t));
    }
    writes_ = Product(inverse_, Scaled(lacks_, strengths_.data()));
  }

  // Takes `d_state` from after the chunk to before it.
  void HeadGradient(const Matrix& d_output, const Matrix& state, const Matrix& d_state,
                    const Sums& sums, const Matrix& gradient) {
    const Matrix d_writes = Product(Scaled(keys_, until_end()), d_state);
    MultiplyInTask(reads_.Transposed(), d_output, d_writes, /*add=*/true);
    // Of diag(β) R.
    const Matrix d_wanted = Product(inverse_.Transposed(), d_writes);
    const Matrix d_reads = Product(d_output, writes_.Transposed());
    // Less the gradient of the matrix that is inverted.
    const Matrix pulls = Product(d_wanted, writes_.Transposed());
    PerToken d_sums{};
    PerToken recalled{};
    for (int64_t t = 0; t < size_; ++t) {
      float d_strength = kernels_.dot(d_wanted.Row(t), lacks_.Row(t), lacks_.columns);
      sums.query_keys.Row(t)[t] += d_reads.Row(t)[t];
      for (int64_t s = 0; s < t; ++s) {
        const float d_query_key = d_reads.Row(t)[s] * decays_.Row(t)[s];
        const float pull = pulls.Row(t)[s] * decays_.Row(t)[s];
        const float d_key_key = -strengths_[t] * pull;
        const float d_gap = d_query_key * query_keys_.Row(t)[s] + d_key_key * key_keys_.Row(t)[s];
        d_strength -= pull * key_keys_.Row(t)[s];
        d_sums[t] += d_gap;
        d_sums[s] -= d_gap;
        sums.query_keys.Row(t)[s] += d_query_key;
        sums.key_keys.Row(t)[s] += d_key_key;
        sums.key_keys.Row(s)[t] += d_key_key;
      }
      gradient.Row(t)[StrengthColumn()] = d_strength * strengths_[t] * (1 - strengths_[t]);
      kernels_.multiply(d_wanted.Row(t), strengths_[t], lacks_.columns,
                        gradient.Row(t) + ValueColumn());
      recalled[t] = -since_start_[t] * strengths_[t];
    }

    // Each term that passes through a state has one decay for each token, whose gradient is the
    // term's product with that of its queries or keys.
    const auto through = [&](const Matrix& rows, const Matrix& a_state, const Matrix& own,
                             const Matrix& sum, const auto& add_to_decays) {
      const Matrix part = Product(rows, a_state.Transposed());
      for (int64_t t = 0; t < size_; ++t) {
        AddScaled(part.Row(t), 1, part.columns, sum.Row(t));
        add_to_decays(t, kernels_.dot(part.Row(t), own.Row(t), part.columns));
      }
    };
    const auto from_start = [&](int64_t t, float term) { d_sums[t] += term; };
    const Matrix d_read = Scaled(d_output, since_start_.data());
    const Matrix d_recalled = Scaled(d_wanted, recalled.data());
    through(d_read, state, queries_, sums.queries, from_start);
    through(d_recalled, state, keys_, sums.keys, from_start);
    float d_log_decay =
        since_start_[size_ - 1] * kernels_.dot(state.data, d_state.data, StateSize());
    through(Scaled(writes_, until_end()), d_state, keys_, sums.keys, [&](int64_t t, float term) {
      d_sums[t] -= term;
      d_log_decay += term;
    });
    for (int64_t t = size_ - 1; t >= 0; --t) {
      d_log_decay += d_sums[t];
      gradient.Row(t)[DecayColumn()] = -d_log_decay * Rate() * Sigmoid(DecayInput(t));
    }

    kernels_.multiply(d_state.data, since_start_[size_ - 1], StateSize(), d_state.data);
    MultiplyInTask(queries_.Transposed(), d_read, d_state, /*add=*/true);
    MultiplyInTask(keys_.Transposed(), d_recalled, d_state, /*add=*/true);
  }

  // A matrix with a row for each of the chunk's tokens, from buffers that the thread reuses.
  Matrix Borrow(int64_t columns) {
    thread_local std::vector<std::vector<float>> buffers;
    if (borrowed_ == buffers.size()) buffers.emplace_back();
    std::vector<float>& buffer = buffers[borrowed_++];
    if (std::ssize(buffer) < size_ * columns) buffer.resize(size_ * columns);
    return {buffer.data(), size_, columns, columns};
  }

  Matrix Zeros(int64_t columns) {
    const Matrix zeros = Borrow(columns);
    std::fill_n(zeros.data, size_ * columns, 0.0F);
    return zeros;
  }

  Matrix Product(const Matrix& a, const Matrix& b) {
    const Matrix product = Borrow(b.columns);
    MultiplyInTask(a, b, product);
    return product;
  }

  // diag(factors) * rows.
  Matrix Scaled(const Matrix& rows, const float* factors) {
    const Matrix scaled = Borrow(rows.columns);
    for (int64_t t = 0; t < size_; ++t) {
      kernels_.multiply(rows.Row(t), factors[t], rows.columns, scaled.Row(t));
    }
    return scaled;
  }

  Matrix Rows(const Matrix& all) const { return all.Rows(first_row_, size_); }
  int64_t QueryColumn() const { return key_head_ * shape_.key_width; }
  int64_t KeyColumn() const { return shape_.keys() + QueryColumn(); }
  int64_t ValueColumn() const { return 2 * shape_.keys() + head_ * shape_.value_width; }
  int64_t StrengthColumn() const { return 2 * shape_.keys() + shape_.values() + head_; }
  int64_t DecayColumn() const { return StrengthColumn() + shape_.value_heads; }

  float Epsilon() const { return kDeltaEpsilon / static_cast<float>(shape_.key_width); }
  float Rate() const { return pass_.delta.rates.const_data_ptr<float>()[head_]; }
  float DecayInput(int64_t t) const {
    return Rows(x_).Row(t)[DecayColumn()] + pass_.delta.biases.const_data_ptr<float>()[head_];
  }
  const float* until_end() const { return decays_.Row(size_ - 1); }

  int64_t StateSize() const { return shape_.key_width * shape_.value_width; }
  int64_t FirstState() const { return sample_ * shape_.value_heads + key_head_ * group_; }
  Matrix AsState(float* data) const {
    return {data, shape_.key_width, shape_.value_width, shape_.value_width};
  }
  Matrix Kept(int64_t member, int64_t chunk) const {
    return AsState(View(pass_.kept).Row((FirstState() + member) * pass_.chunks() + chunk));
  }

  const RowKernels& kernels_ = GetRowKernels();
  const Pass& pass_;
  DeltaShape shape_;
  int64_t group_;
  int64_t sample_;
  int64_t key_head_;
  Matrix x_;
  // Weights that make an RMS norm give unit keys, and queries of length 1 / sqrt(width).
  std::vector<float> query_norm_;
  std::vector<float> key_norm_;

  // Of the present chunk.
  int64_t first_row_ = 0;
  int64_t size_ = 0;
  size_t borrowed_ = 0;
  size_t chunk_borrowed_ = 0;
  Matrix queries_{};
  Matrix keys_{};
  Matrix query_keys_{};
  Matrix key_keys_{};

  // Of the present value head: β, exp G, Γ, Q Kᵀ ⊙ Γ, the inverse, R and Δ.
  int64_t head_ = 0;
  PerToken strengths_{};
  PerToken since_start_{};
  Matrix decays_{};
  Matrix reads_{};
  Matrix inverse_{};
  Matrix lacks_{};
  Matrix writes_{};
};

}  // namespace

at::Tensor ChunkedDeltaRule(const at::Tensor& x, const Delta& delta) {
  const DeltaShape& shape = delta.shape;
  Pass pass{x, delta};
  if (x.requires_grad() && at::GradMode::is_enabled()) {
    pass.kept = x.new_empty(
        {pass.samples() * shape.value_heads * pass.chunks(), shape.key_width * shape.value_width});
  }
  const at::Tensor output = x.new_empty({x.size(0), shape.values()});
  ParallelFor(pass.tasks(), [&](int64_t task) { Task(pass, task).Forward(View(output)); });
  return Differentiable(x, output, [pass](const at::Tensor& output_gradient) {
    at::Tensor gradient = pass.x.new_empty(pass.x.sizes());
    ParallelFor(pass.tasks(), [&](int64_t task) {
      Task(pass, task).Backward(View(output_gradient), View(gradient));
    });
    return gradient;
  });
}

}  // namespace quarry
