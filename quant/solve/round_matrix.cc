#include "quant/solve/round_matrix.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <vector>

#include "model/cpu/matmul.h"
#include "model/cpu/parallel.h"
#include "quant/cpu/kernels.h"
#include "quant/solve/candidates.h"

namespace quarry {
namespace {

using Line = std::array<float, kSolvedRows>;
using Lines = std::vector<Line>;

// The grids of kSolvedRows rows, in one line or in one for each column.
struct Grids {
  explicit Grids(int64_t lines) : scales(lines), lowest(lines), highest(lines) {}

  void Set(int64_t line, int64_t row, const GroupGrid& grid, bool stays_zero) {
    scales[line][row] = grid.scale;
    lowest[line][row] = stays_zero ? 0 : grid.lowest;
    highest[line][row] = stays_zero ? 0 : grid.highest;
  }

  Lines scales;
  Lines lowest;
  Lines highest;
};

// One task: kSolvedRows rows, held column by column in the factor's order.
class RowTile {
 public:
  RowTile(const at::Tensor& weight, const at::Tensor& source, const Grid& grid,
          const Factor& factor, const QuantizedMatrix& result, int64_t first_row)
      : grid_(grid),
        run_(SearchedGroup(grid) > 0 ? grid.group_size : std::gcd(grid.group_size, 128)),
        rows_(std::min(kSolvedRows, weight.size(0) - first_row)),
        order_(factor.order().const_data_ptr<int64_t>(), weight.size(1)),
        feedback_(View(factor.feedback())),
        importance_(factor.importance().const_data_ptr<float>()),
        source_(View(source).Rows(first_row, rows_)),
        codes_(View<uint8_t>(result.codes).Rows(first_row, rows_)),
        scales_(View(result.scales).Rows(first_row, rows_)),
        zeros_(View<uint8_t>(result.zeros).Rows(first_row, rows_)),
        weights_(order_.size()),
        errors_(order_.size()),
        values_(grid.group_size),
        levels_(grid.group_size) {
    const Matrix own = View(weight).Rows(first_row, rows_);
    for (size_t k = 0; k < order_.size(); ++k) {
      for (int64_t row = 0; row < rows_; ++row) weights_[k][row] = own.Row(row)[order_[k]];
    }
  }

  void RoundOnFixedGrids(std::span<const Shares> candidates) {
    const int64_t size = grid_.group_size;
    std::vector<std::vector<int64_t>> members(scales_.columns);
    for (int64_t k = 0; k < std::ssize(order_); ++k) members[order_[k] / size].push_back(k);
    std::vector<Grids> chosen;
    std::vector<float> importance(size);
    for (int64_t group = 0; group < scales_.columns; ++group) {
      for (size_t i = 0; i < members[group].size(); ++i) {
        values_[i] = weights_[members[group][i]];
        importance[i] = importance_[members[group][i]];
      }
      ColumnRun plain = RunAt(0);
      plain.columns = std::ssize(members[group]);
      plain.feedback = nullptr;
      plain.importance = importance.data();
      chosen.push_back(Search(plain, group, candidates));
    }

    run_ = std::gcd(run_, std::ssize(order_));
    Grids grids(run_);
    for (int64_t first = 0; first < std::ssize(order_); first += run_) {
      for (int64_t i = 0; i < run_; ++i) {
        const Grids& own = chosen[order_[first + i] / size];
        grids.scales[i] = own.scales[0];
        grids.lowest[i] = own.lowest[0];
        grids.highest[i] = own.highest[0];
      }
      TakeInErrors(first);
      Commit(first, grids);
    }
  }

  void RoundOnSearchedGrids(std::span<const Shares> candidates) {
    for (int64_t first = 0; first < std::ssize(order_); first += run_) {
      const int64_t group = order_[first] / grid_.group_size;
      run_ = grid_.GroupSize(group, std::ssize(order_));
      TakeInErrors(first);
      Commit(first, Search(RunAt(first), group, candidates));
    }
  }

 private:
  static Matrix AsMatrix(Lines& lines, int64_t count) {
    return {lines[0].data(), count, kSolvedRows, kSolvedRows};
  }

  // Sets the values of the run of columns from `first`, given all errors before it.
  void TakeInErrors(int64_t first) {
    std::copy_n(&weights_[first], run_, values_.begin());
    if (first == 0) return;
    MultiplyInTask(feedback_.Rows(first, run_).Columns(0, first), AsMatrix(errors_, first),
                   AsMatrix(values_, run_), /*add=*/true);
  }

  ColumnRun RunAt(int64_t first) {
    return {.grid = grid_,
            .columns = run_,
            .weights = weights_[first].data(),
            .values = values_[0].data(),
            .feedback = feedback_.Row(first) + first,
            .feedback_stride = feedback_.stride,
            .importance = importance_ + first,
            .levels = levels_[0].data(),
            .errors = errors_[first].data(),
            .costs = costs_.data()};
  }

  static void Round(ColumnRun run, const Grids& grids) {
    run.scales = grids.scales[0].data();
    run.lowest = grids.lowest[0].data();
    run.highest = grids.highest[0].data();
    run.grid_stride = grids.scales.size() == 1 ? 0 : kSolvedRows;
    GetQuantKernels().round_columns(run);
  }

  // Finds and records each row's best grid for the present values, which are those of `group`.
  Grids Search(const ColumnRun& run, int64_t group, std::span<const Shares> candidates) {
    std::array<GroupRange, kSolvedRows> ranges{};
    std::array<bool, kSolvedRows> stays_zero{};
    for (int64_t row = 0; row < rows_; ++row) {
      for (const Line& column : std::span(values_).first(run.columns)) {
        ranges[row].low = std::min(ranges[row].low, column[row]);
        ranges[row].high = std::max(ranges[row].high, column[row]);
      }
      const std::span source(source_.Row(row) + group * grid_.group_size, run.columns);
      stays_zero[row] = std::ranges::all_of(source, [](float weight) { return weight == 0; });
    }

    Grids grids(1);
    std::array<GroupGrid, kSolvedRows> tried{};
    std::array<GroupGrid, kSolvedRows> best{};
    Line least{};
    for (size_t index = 0; index < candidates.size(); ++index) {
      const Shares shares = candidates[index];
      for (int64_t row = 0; row < kSolvedRows; ++row) {
        tried[row] = FitGroup({ranges[row].low, ranges[row].high, shares.low, shares.high}, grid_);
        grids.Set(0, row, tried[row], stays_zero[row]);
      }
      Round(run, grids);
      for (int64_t row = 0; row < kSolvedRows; ++row) {
        if (index > 0 && costs_[row] >= least[row]) continue;
        least[row] = costs_[row];
        best[row] = tried[row];
      }
    }
    for (int64_t row = 0; row < kSolvedRows; ++row) grids.Set(0, row, best[row], stays_zero[row]);
    for (int64_t row = 0; row < rows_; ++row) {
      scales_.Row(row)[group] = best[row].scale;
      zeros_.Row(row)[group] = ZeroPoint(best[row], grid_);
    }
    return grids;
  }

  void Commit(int64_t first, const Grids& grids) {
    Round(RunAt(first), grids);
    for (int64_t i = 0; i < run_; ++i) {
      const int64_t column = order_[first + i];
      const int64_t group = column / grid_.group_size;
      for (int64_t row = 0; row < rows_; ++row) {
        codes_.Row(row)[column] = ToCode(levels_[i][row], zeros_.Row(row)[group], grid_);
      }
    }
  }

  Grid grid_;
  // Columns that are rounded at a time.
  int64_t run_;
  int64_t rows_;
  std::span<const int64_t> order_;
  Matrix feedback_;
  const float* importance_;
  Matrix source_;
  MatrixView<uint8_t> codes_;
  Matrix scales_;
  MatrixView<uint8_t> zeros_;
  Lines weights_;
  Lines errors_;
  // Of the present run of columns.
  Lines values_;
  Lines levels_;
  Line costs_{};
};

template <typename Solve>
QuantizedMatrix SolveTiles(const at::Tensor& weight, const at::Tensor& source, const Grid& grid,
                           const Factor& factor, const Solve& solve) {
  QuantizedMatrix result = EmptyMatrix(weight, grid);
  ParallelFor(CeilDiv(weight.size(0), kSolvedRows), [&](int64_t i) {
    RowTile tile(weight, source, grid, factor, result, i * kSolvedRows);
    solve(tile);
  });
  return result;
}

}  // namespace

QuantizedMatrix RoundOnFixedGrids(const at::Tensor& weight, const Grid& grid,
                                  const Factor& factor) {
  return SolveTiles(weight, weight, grid, factor,
                    [&](RowTile& tile) { tile.RoundOnFixedGrids(FewCandidates(grid)); });
}

QuantizedMatrix RoundOnSearchedGrids(const at::Tensor& weight, const at::Tensor& source,
                                     const Grid& grid, const Factor& factor) {
  const std::vector<Shares> candidates = AllCandidates(grid);
  return SolveTiles(weight, source, grid, factor, [&](RowTile& tile) {
    SearchedGroup(grid) > 0 ? tile.RoundOnSearchedGrids(candidates)
                            : tile.RoundOnFixedGrids(candidates);
  });
}

int64_t SearchedGroup(const Grid& grid) {
  return grid.number == Number::kFp8 ? 0 : grid.group_size;
}

}  // namespace quarry
