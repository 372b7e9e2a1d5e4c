#include "model/cpu/attention.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "model/autograd.h"
#include "model/cpu/kernels.h"
#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "model/cpu/short_operand.h"
#include "model/sizes.h"

namespace quarry {
namespace {

// Rows of a tile: its positions times the query heads that share a key head.
constexpr int64_t kTileRows = 96;
// The tiles of one key head are dealt to this many tasks.
constexpr int64_t kShares = 2;

// Matrices that a thread reuses from task to task.
enum Buffer {
  kKeys,
  kValues,
  kTurned,
  kQueries,
  kWeights,
  kResult,
  kOutputGradient,
  kScoreGradient,
  kBuffers
};

// An odd number of cache lines keeps the rows of a column from evicting each other.
int64_t Stride(int64_t columns) { return (CeilDiv(columns, 16) | 1) * 16; }

Matrix Borrow(Buffer buffer, int64_t rows, int64_t columns) {
  thread_local std::array<std::vector<float>, kBuffers> buffers;
  std::vector<float>& storage = buffers[buffer];
  if (std::ssize(storage) < rows * Stride(columns)) storage.resize(rows * Stride(columns));
  return {storage.data(), rows, columns, Stride(columns)};
}

// What both passes share.
struct Attention {
  Attention(const at::Tensor& input, const Heads& heads)
      : qkv(input),
        heads(heads),
        group(heads.queries / heads.keys),
        positions(std::max<int64_t>(8, kTileRows / group / 8 * 8)),
        output(qkv.new_empty({qkv.size(0), heads.queries * heads.width})),
        denominators(qkv.new_empty({qkv.size(0), heads.queries})) {
    for (int64_t end = positions; end < heads.tokens + positions; end += positions) {
      const int64_t keys = end - heads.FirstSeen(end - positions);
      tile_starts.push_back(tile_starts.back() + positions * group * Stride(keys));
    }
    const int64_t key_heads = tasks() / kShares;
    if (qkv.requires_grad() && at::GradMode::is_enabled() &&
        key_heads * tile_starts.back() <= KeptAttentionWeights()) {
      kept = qkv.new_empty({key_heads, tile_starts.back()});
    }
  }

  int64_t tasks() const { return qkv.size(0) / heads.tokens * heads.keys * kShares; }

  at::Tensor qkv;
  Heads heads;
  // Query heads for each key head, and positions in each tile.
  int64_t group;
  int64_t positions;
  at::Tensor output;
  // Softmax is held as weights and their sum for each token and query head. If the weights are
  // kept, a row has the tiles of one key head in one sample.
  at::Tensor denominators;
  at::Tensor kept;
  std::vector<int64_t> tile_starts = {0};
};

// One task: a share of the query tiles of one key head in one sample.
class Task {
 public:
  Task(const Attention& attention, int64_t index)
      : attention_(attention),
        heads_(attention.heads),
        group_(attention.group),
        share_(index % kShares),
        head_(index / kShares % heads_.keys),
        first_row_(index / kShares / heads_.keys * heads_.tokens),
        scale_(1 / std::sqrt(static_cast<float>(heads_.width))),
        qkv_(View(attention.qkv)),
        output_(View(attention.output)),
        denominators_(View(attention.denominators)),
        kept_(attention.kept.defined() ? View(attention.kept).Row(index / kShares) : nullptr),
        keys_(CopyHead(kKeys, heads_.queries + head_)),
        values_(CopyHead(kValues, heads_.queries + heads_.keys + head_)) {}

  void Forward() {
    const Matrix turned = Turn(keys_);
    ForEachTile([&](const Matrix& queries, const Matrix& weights) {
      Weigh(queries, turned, weights);
      const Matrix result = Borrow(kResult, weights.rows, heads_.width);
      MultiplyInTask(weights, values_.Rows(first_key_, seen_), result);
      Store(result);
    });
  }

  // The keys at either end of what a tile sees, which fill no panel, stay in fp32.
  void ForwardInShorts() {
    const ShortOperand keys(keys_);
    const ShortOperand values(Turn(values_));
    ForEachTile([&](const Matrix& queries, const Matrix& tile) {
      const int64_t end = first_key_ + seen_;
      const int64_t skipped = first_key_ % kShortColumns;
      const Matrix scores =
          Borrow(kWeights, tile.rows, CeilDiv(skipped + seen_, kShortColumns) * kShortColumns);
      keys.Multiply(queries, first_key_ - skipped, 0, scores);
      const Matrix weights = scores.Columns(skipped, seen_);
      Soften(weights);

      const Matrix result = Borrow(kResult, weights.rows, heads_.width);
      const int64_t from = std::min(end, CeilDiv(first_key_, kShortDepth) * kShortDepth);
      const int64_t to = std::max(from, end / kShortDepth * kShortDepth);
      const auto part = [&](int64_t a, int64_t b) {
        return weights.Columns(a - first_key_, b - a);
      };
      bool add = to > from;
      if (add) values.Multiply(part(from, to), 0, from, result);
      for (const auto& [a, b] : {std::pair(first_key_, from), {to, end}}) {
        if (b > a)
          MultiplyInTask(part(a, b), values_.Rows(a, b - a), result, std::exchange(add, true));
      }
      Store(result);
    });
  }

  // Writes the queries' gradient into `gradient`, and adds that of the keys and values to this
  // task's own sums.
  void Backward(const Matrix& output_gradient, const Matrix& gradient, const Matrix& key_sum,
                const Matrix& value_sum) {
    const Matrix turned = Turn(values_);
    ForEachTile([&](const Matrix& queries, const Matrix& weights) {
      if (kept_ == nullptr) Weigh(queries, keys_.Transposed(), weights);
      const Matrix d_output = Borrow(kOutputGradient, weights.rows, heads_.width);
      for (int64_t row = 0; row < weights.rows; ++row) {
        Normalize(row, At(output_gradient, row, heads_.width), d_output.Row(row));
      }
      const Matrix d_scores = Borrow(kScoreGradient, weights.rows, seen_);
      MultiplyInTask(d_output, turned.Columns(first_key_, seen_), d_scores);
      for (int64_t row = 0; row < weights.rows; ++row) {
        const float expected =
            kernels_.dot(d_output.Row(row), At(output_, row, heads_.width), heads_.width);
        kernels_.softmax_gradient(weights.Row(row), d_scores.Row(row), scale_, expected, seen_);
      }
      MultiplyInTask(weights.Transposed(), d_output, value_sum.Rows(first_key_, seen_),
                     /*add=*/true);
      MultiplyInTask(d_scores.Transposed(), queries, key_sum.Rows(first_key_, seen_), /*add=*/true);
      const Matrix d_queries = Borrow(kResult, weights.rows, heads_.width);
      MultiplyInTask(d_scores, keys_.Rows(first_key_, seen_), d_queries);
      for (int64_t row = 0; row < weights.rows; ++row) {
        std::copy_n(d_queries.Row(row), heads_.width, At(gradient, row, heads_.width));
      }
    });
  }

 private:
  // Calls `visit(queries, the place of their weights for the keys that the tile sees)`.
  template <typename Visit>
  void ForEachTile(const Visit& visit) {
    for (int64_t tile = share_; tile * attention_.positions < heads_.tokens; tile += kShares) {
      begin_ = tile * attention_.positions;
      const int64_t end = std::min(heads_.tokens, begin_ + attention_.positions);
      first_key_ = heads_.FirstSeen(begin_);
      seen_ = end - first_key_;
      const Matrix queries = Borrow(kQueries, (end - begin_) * group_, heads_.width);
      for (int64_t row = 0; row < queries.rows; ++row) {
        std::copy_n(At(qkv_, row, heads_.width), heads_.width, queries.Row(row));
      }
      visit(queries, kept_ == nullptr ? Borrow(kWeights, queries.rows, seen_)
                                      : Matrix{kept_ + attention_.tile_starts[tile], queries.rows,
                                               seen_, Stride(seen_)});
    }
  }

  void Weigh(const Matrix& queries, const Matrix& turned_keys, const Matrix& weights) const {
    MultiplyInTask(queries, turned_keys.Columns(first_key_, seen_), weights);
    Soften(weights);
  }

  // From scores to weights.
  void Soften(const Matrix& weights) const {
    for (int64_t row = 0; row < weights.rows; ++row) {
      const int64_t position = begin_ + row / group_;
      float* first = weights.Row(row) + heads_.FirstSeen(position) - first_key_;
      float* end = weights.Row(row) + position + 1 - first_key_;
      *At(denominators_, row, 1) = kernels_.softmax(first, scale_, end - first);
      std::fill(weights.Row(row), first, 0.0F);
      std::fill(end, weights.Row(row) + seen_, 0.0F);
    }
  }

  void Store(const Matrix& result) const {
    for (int64_t row = 0; row < result.rows; ++row) {
      Normalize(row, result.Row(row), At(output_, row, heads_.width));
    }
  }

  // Dividing one head's values is cheaper than dividing all the weights.
  void Normalize(int64_t row, const float* from, float* to) const {
    kernels_.multiply(from, 1 / *At(denominators_, row, 1), heads_.width, to);
  }

  // Where a tile's row lies in a matrix that has `width` values for each query head.
  float* At(const Matrix& matrix, int64_t row, int64_t width) const {
    return matrix.Row(first_row_ + begin_ + row / group_) + (head_ * group_ + row % group_) * width;
  }

  Matrix CopyHead(Buffer buffer, int64_t head) const {
    const Matrix copy = Borrow(buffer, heads_.tokens, heads_.width);
    for (int64_t row = 0; row < copy.rows; ++row) {
      std::copy_n(qkv_.Row(first_row_ + row) + head * heads_.width, heads_.width, copy.Row(row));
    }
    return copy;
  }

  // oneDNN is quicker with a right operand that is not a transposed view.
  static Matrix Turn(const Matrix& from) {
    const Matrix turned = Borrow(kTurned, from.columns, from.rows);
    for (int64_t row = 0; row < from.rows; ++row) {
      for (int64_t column = 0; column < from.columns; ++column) {
        turned.Row(column)[row] = from.Row(row)[column];
      }
    }
    return turned;
  }

  const RowKernels& kernels_ = GetRowKernels();
  const Attention& attention_;
  Heads heads_;
  int64_t group_;
  int64_t share_;
  int64_t head_;
  int64_t first_row_;
  float scale_;
  Matrix qkv_;
  Matrix output_;
  Matrix denominators_;
  float* kept_;
  Matrix keys_;
  Matrix values_;
  // The present tile's first position, and the keys that any of its queries see.
  int64_t begin_ = 0;
  int64_t first_key_ = 0;
  int64_t seen_ = 0;
};

at::Tensor Gradient(const Attention& attention, const at::Tensor& output_gradient) {
  const at::Tensor& qkv = attention.qkv;
  const Heads& heads = attention.heads;
  at::Tensor gradient = qkv.new_empty(qkv.sizes());
  const at::Tensor sums = qkv.new_zeros({attention.tasks() * 2 * heads.tokens, heads.width});
  const auto sum_of = [&, all = View(sums)](int64_t task, int64_t kind) {
    return all.Rows((task * 2 + kind) * heads.tokens, heads.tokens);
  };
  ParallelFor(attention.tasks(), [&](int64_t task) {
    Task(attention, task)
        .Backward(View(output_gradient), View(gradient), sum_of(task, 0), sum_of(task, 1));
  });
  ParallelRows(qkv.size(0), 2 * heads.keys * heads.width, [&, all = View(gradient)](int64_t row) {
    for (int64_t head = 0; head < 2 * heads.keys; ++head) {
      float* total = all.Row(row) + (heads.queries + head) * heads.width;
      const int64_t first_task = (row / heads.tokens * heads.keys + head % heads.keys) * kShares;
      std::fill_n(total, heads.width, 0.0F);
      for (int64_t task = first_task; task < first_task + kShares; ++task) {
        const float* part = sum_of(task, head / heads.keys).Row(row % heads.tokens);
#pragma omp simd
        for (int64_t i = 0; i < heads.width; ++i) total[i] += part[i];
      }
    }
  });
  return gradient;
}

}  // namespace

at::Tensor AttentionInShorts(const at::Tensor& qkv, const Heads& heads) {
  // Fewer keys would not repay the rounding.
  if (heads.tokens - heads.FirstSeen(heads.tokens - 1) < 2 * kShortDepth)
    return TiledAttention(qkv.detach(), heads);
  const Attention attention(qkv.detach(), heads);
  const at::Tensor lengths = qkv.detach()
                                 .view({-1, heads.tokens, qkv.size(1) / heads.width, heads.width})
                                 .norm(2, 3)
                                 .amax(1);
  const at::Tensor queries = lengths.narrow(1, 0, heads.queries).unflatten(1, {heads.keys, -1});
  const at::Tensor scores = queries.amax(2).mul(lengths.narrow(1, heads.queries, heads.keys));
  // A score is off by about a 100,000th of the most that its query and key could give. Large
  // biases, as Qwen2.5 has, would make that matter.
  const double most = 500 * std::sqrt(static_cast<double>(heads.width));
  ParallelFor(attention.tasks(), [&, score = scores.const_data_ptr<float>()](int64_t index) {
    Task task(attention, index);
    score[index / kShares] < most ? task.ForwardInShorts() : task.Forward();
  });
  return attention.output;
}

at::Tensor TiledAttention(const at::Tensor& qkv, const Heads& heads) {
  Attention attention(qkv, heads);
  ParallelFor(attention.tasks(), [&](int64_t task) { Task(attention, task).Forward(); });
  const at::Tensor output = std::exchange(attention.output, attention.output.detach());
  return Differentiable(qkv, output, [attention](const at::Tensor& gradient) {
    return Gradient(attention, gradient);
  });
}

}  // namespace quarry
