#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "model/layers.h"

namespace quarry::table {

// One of an output's tensors, and what it is made of. It serves both to write the tensor and to
// read the source's back from it.
struct Entry {
  enum Kind {
    // Norms, biases and convolutions.
    kSmall,
    // See GateLayers.
    kGates,
    kMatrix
  };

  struct Source {
    std::string tensor;
    // Empty unless it is a linear layer's weight.
    std::string layer;
  };

  // Consecutive rows of a source, counted as if it had the entry's width.
  struct Run {
    size_t source;
    int64_t first;
    int64_t count;
  };

  std::string name;
  Kind kind = kSmall;
  // Outermost first. Each value of a vector is a row.
  std::vector<int64_t> shape;
  std::vector<Source> sources;
  // The entry's rows, in order.
  std::vector<Run> runs;
  // If not empty, a row is cut into as many equal parts, and part i is the source's `columns[i]`.
  std::vector<int64_t> columns;
  // A value x is stored as -exp(x) if it is a rate, and else as (x + offset) * gain.
  bool is_rate = false;
  float offset = 0;
  float gain = 1;

  int64_t width() const { return shape.size() == 1 ? 1 : shape.back(); }
  int64_t rows() const;
  bool changes_values() const { return is_rate || offset != 0 || gain != 1; }

  // Visits the runs, cut to fit some of the entry's rows, each with its first row among those.
  void ForEachRun(int64_t first, int64_t count,
                  const std::function<void(const Run& run, int64_t row)>& visit) const;

  // From a row of the source to the entry's, and back.
  void Apply(std::span<float> row) const;
  void Undo(std::span<float> row) const;

  // The same for anything that has one value for each column, or for each group of them.
  template <typename T>
  void MoveColumns(std::span<T> row, bool back = false) const {
    if (columns.empty()) return;
    const std::vector<T> old(row.begin(), row.end());
    const size_t size = row.size() / columns.size();
    for (size_t i = 0; i < columns.size(); ++i) {
      const auto from = static_cast<size_t>(columns[i]);
      std::copy_n(&old[(back ? i : from) * size], size, &row[(back ? from : i) * size]);
    }
  }
};

// The layers' weights or biases, one below the other.
Entry Weights(std::string name, std::span<const Layer> layers, int64_t inputs,
              Entry::Kind kind = Entry::kMatrix);
Entry Biases(std::string name, std::span<const Layer> layers);

// All of one tensor, in this shape.
Entry Whole(std::string name, std::string tensor, std::vector<int64_t> shape);
Entry Norm(std::string name, std::string tensor, int64_t size, const Architecture& architecture);
// A tied embedding is the head's layer too.
Entry Embedding(std::string name, const Architecture& architecture);
Entry Head(std::string name, const Architecture& architecture);

}  // namespace quarry::table
