#include "model/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "model/autograd.h"
#include "model/cpu/kernels.h"
#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"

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
  kQueries,
  kScores,
  kResult,
  kOutputGradient,
  kScoreGradient,
  kBuffers
};

Matrix Borrow(Buffer buffer, int64_t rows, int64_t columns) {
  thread_local std::array<std::vector<float>, kBuffers> buffers;
  // An odd number of cache lines keeps the rows of a column from evicting each other.
  const int64_t stride = (CeilDiv(columns, 16) | 1) * 16;
  std::vector<float>& storage = buffers[buffer];
  if (std::ssize(storage) < rows * stride) storage.resize(rows * stride);
  return {storage.data(), rows, columns, stride};
}

// One task: a share of the query tiles of one key head in one sample.
class Task {
 public:
  static int64_t Count(const Matrix& qkv, const Heads& heads) {
    return qkv.rows / heads.tokens * heads.keys * kShares;
  }

  Task(const Matrix& qkv, const Heads& heads, int64_t index)
      : heads_(heads),
        group_(heads.queries / heads.keys),
        share_(index % kShares),
        head_(index / kShares % heads.keys),
        first_row_(index / kShares / heads.keys * heads.tokens),
        scale_(1 / std::sqrt(static_cast<float>(heads.width))),
        qkv_(qkv),
        keys_(Copy(kKeys, HeadOf(qkv, heads.queries + head_))),
        values_(Copy(kValues, HeadOf(qkv, heads.queries + heads.keys + head_))) {}

  void Forward(const Matrix& output, const Matrix& log_sums) {
    ForEachQueryTile([&](const Matrix& /*queries*/, const Matrix& scores) {
      for (int64_t row = 0; row < scores.rows; ++row) {
        *At(log_sums, row, 1) = kernels_.softmax(scores.Row(row), scale_, Mask(scores, row));
      }
      const Matrix result = Borrow(kResult, scores.rows, heads_.width);
      MultiplyInTask(scores, values_.Rows(0, end_), result);
      Scatter(result, output);
    });
  }

  // Writes the queries' gradient into `gradient`, and adds that of the keys and values to this
  // task's own sums.
  void Backward(const Matrix& output, const Matrix& log_sums, const Matrix& output_gradient,
                const Matrix& gradient, const Matrix& key_sum, const Matrix& value_sum) {
    ForEachQueryTile([&](const Matrix& queries, const Matrix& scores) {
      const Matrix d_output = Gather(kOutputGradient, output_gradient);
      const Matrix d_scores = Borrow(kScoreGradient, scores.rows, end_);
      MultiplyInTask(d_output, values_.Rows(0, end_).Transposed(), d_scores);
      for (int64_t row = 0; row < scores.rows; ++row) {
        const float expected =
            kernels_.dot(d_output.Row(row), At(output, row, heads_.width), heads_.width);
        Mask(d_scores, row);
        kernels_.softmax_gradient(scores.Row(row), d_scores.Row(row), scale_, *At(log_sums, row, 1),
                                  expected, Mask(scores, row));
      }
      MultiplyInTask(scores.Transposed(), d_output, value_sum.Rows(0, end_), /*add=*/true);
      MultiplyInTask(d_scores.Transposed(), queries, key_sum.Rows(0, end_), /*add=*/true);
      const Matrix d_queries = Borrow(kResult, scores.rows, heads_.width);
      MultiplyInTask(d_scores, keys_.Rows(0, end_), d_queries);
      Scatter(d_queries, gradient);
    });
  }

 private:
  // Calls `visit(queries, their scores against the keys up to the tile's end)`.
  template <typename Visit>
  void ForEachQueryTile(const Visit& visit) {
    const int64_t positions = std::max<int64_t>(8, kTileRows / group_ / 8 * 8);
    for (begin_ = share_ * positions; begin_ < heads_.tokens; begin_ += kShares * positions) {
      end_ = std::min(heads_.tokens, begin_ + positions);
      const Matrix queries = Gather(kQueries, qkv_);
      const Matrix scores = Borrow(kScores, queries.rows, end_);
      MultiplyInTask(queries, keys_.Rows(0, end_).Transposed(), scores);
      visit(queries, scores);
    }
  }

  // Zeroes what a tile's row may not see, and returns how many keys it does see.
  int64_t Mask(const Matrix& scores, int64_t row) const {
    const int64_t visible = begin_ + row / group_ + 1;
    std::fill(scores.Row(row) + visible, scores.Row(row) + end_, 0.0F);
    return visible;
  }

  // Where a tile's row lies in a matrix that has `width` values for each query head.
  float* At(const Matrix& matrix, int64_t row, int64_t width) const {
    return matrix.Row(first_row_ + begin_ + row / group_) + (head_ * group_ + row % group_) * width;
  }

  Matrix Gather(Buffer buffer, const Matrix& from) const {
    const Matrix tile = Borrow(buffer, (end_ - begin_) * group_, heads_.width);
    for (int64_t row = 0; row < tile.rows; ++row) {
      std::copy_n(At(from, row, heads_.width), heads_.width, tile.Row(row));
    }
    return tile;
  }

  void Scatter(const Matrix& tile, const Matrix& to) const {
    for (int64_t row = 0; row < tile.rows; ++row) {
      std::copy_n(tile.Row(row), heads_.width, At(to, row, heads_.width));
    }
  }

  Matrix HeadOf(const Matrix& qkv, int64_t head) const {
    return qkv.Rows(first_row_, heads_.tokens).Columns(head * heads_.width, heads_.width);
  }

  static Matrix Copy(Buffer buffer, const Matrix& from) {
    const Matrix copy = Borrow(buffer, from.rows, from.columns);
    for (int64_t row = 0; row < from.rows; ++row) {
      std::copy_n(from.Row(row), from.columns, copy.Row(row));
    }
    return copy;
  }

  const RowKernels& kernels_ = GetRowKernels();
  Heads heads_;
  int64_t group_;
  int64_t share_;
  int64_t head_;
  int64_t first_row_;
  float scale_;
  Matrix qkv_;
  Matrix keys_;
  Matrix values_;
  // The present tile's positions.
  int64_t begin_ = 0;
  int64_t end_ = 0;
};

at::Tensor Gradient(const at::Tensor& qkv, const Heads& heads, const at::Tensor& output,
                    const at::Tensor& log_sums, const at::Tensor& output_gradient) {
  const int64_t tasks = Task::Count(View(qkv), heads);
  at::Tensor gradient = qkv.new_empty(qkv.sizes());
  const at::Tensor sums = qkv.new_zeros({tasks * 2 * heads.tokens, heads.width});
  const auto sum_of = [&, all = View(sums)](int64_t task, int64_t kind) {
    return all.Rows((task * 2 + kind) * heads.tokens, heads.tokens);
  };
  ParallelFor(tasks, [&](int64_t task) {
    Task(View(qkv), heads, task)
        .Backward(View(output), View(log_sums), View(output_gradient), View(gradient),
                  sum_of(task, 0), sum_of(task, 1));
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

at::Tensor TiledAttention(const at::Tensor& qkv, const Heads& heads) {
  const at::Tensor output = qkv.new_empty({qkv.size(0), heads.queries * heads.width});
  const at::Tensor log_sums = qkv.new_empty({qkv.size(0), heads.queries});
  ParallelFor(Task::Count(View(qkv), heads), [&](int64_t task) {
    Task(View(qkv), heads, task).Forward(View(output), View(log_sums));
  });
  return Differentiable(qkv, output, [=, output = output.detach()](const at::Tensor& gradient) {
    return Gradient(qkv, heads, output, log_sums, gradient);
  });
}

}  // namespace quarry
