#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "quant/quantized_layer.h"
#include "stages/formats/checkpoint/tiling.h"

namespace quarry {

// The widths of the codes that can be read.
inline constexpr std::array kCodeBits = {2, 3, 4, 8};

// The tensors that stand for a quantized layer in a checkpoint. Each is named by the layer and a
// suffix.
class Layout {
 public:
  using Emit = std::function<void(const std::string& suffix, std::span<const std::byte> bytes)>;

  virtual ~Layout() = default;

  virtual std::map<std::string, TensorType> Tensors(const Grid& grid, int64_t outputs,
                                                    int64_t inputs) const = 0;
  virtual void Pack(const QuantizedLayer& layer, const Emit& emit) const = 0;

  // The grid is read off the tensors' shapes and types. Nothing if the layer is stored in float.
  virtual std::optional<QuantizedLayer> Unpack(const TensorIndex& tensors, const std::string& layer,
                                               const Tiling& tiling) const = 0;
};

// What layouts are made of.

// These throw InputErrors that name what another tool's layer lacks, or holds otherwise.
StoredTensor FindTensor(const TensorIndex& tensors, const std::string& name);
StoredTensor FindWords(const TensorIndex& tensors, const std::string& name);
// Of each value, if so many words hold so many.
int PackedBits(const std::string& layer, int64_t words, int64_t values);

template <typename T>
std::span<const std::byte> AsBytes(const std::vector<T>& values) {
  return std::as_bytes(std::span(values));
}

template <typename T, typename Convert>
auto Map(const std::vector<T>& values, const Convert& convert) {
  std::vector<decltype(convert(T()))> result(values.size());
  std::ranges::transform(values, result.begin(), convert);
  return result;
}

template <typename T>
std::vector<T> Transpose(const std::vector<T>& values, int64_t rows) {
  constexpr int64_t kBand = 32;
  const int64_t columns = std::ssize(values) / rows;
  std::vector<T> result(values.size());
  for (int64_t first = 0; first < rows; first += kBand) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = first; row < std::min(rows, first + kBand); ++row) {
        result[column * rows + row] = values[row * columns + column];
      }
    }
  }
  return result;
}

}  // namespace quarry
