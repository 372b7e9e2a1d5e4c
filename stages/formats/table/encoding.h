#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace quarry::table {

// Where a row's bytes lie. An encoding may keep them in two arrays, such as codes and scales.
using Planes = std::array<std::byte*, 2>;

// One row of a QuantizedLayer, with a byte for each code.
struct TunedRow {
  std::span<const uint8_t> codes;
  const float* scales;
  const uint8_t* zeros;
};

// How a format stores rows of numbers.
class Encoding {
 public:
  virtual ~Encoding() = default;

  // For each plane.
  virtual std::vector<uint64_t> RowBytes(int64_t width) const = 0;

  // Rounds by the format's own rule. `importance` has a weight for each column's error, or is null.
  virtual void Encode(std::span<const float> row, const float* importance, Planes to) const = 0;
  // Keeps the codes. Only for a row on the grid that the format declared for this encoding.
  virtual void Pack(const TunedRow& row, Planes to) const;
  virtual void Decode(Planes from, std::span<float> row) const = 0;

  // For estimates: the operations that Encode takes for each value.
  virtual double cost() const { return 0; }
};

// "F32", "F16" or "BF16". Null for any other name.
const Encoding* FindFloatEncoding(std::string_view name);

}  // namespace quarry::table
