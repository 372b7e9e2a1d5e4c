#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/layers.h"

namespace quarry::onnx_export {

// The RoPE of some positions, counted from zero.
struct RopeTable {
  std::vector<float> frequencies;
  float gain;
  int64_t positions;
};

// What one of a graph's weights is made of. It is stored beside the weight, so that the source's
// tensors can be read back from the file alone.
struct Content {
  // Stored by value.
  enum Kind {
    // Of float tensors: their rows, the same as columns, a norm's factors, or -exp of each value.
    kRows,
    kColumns,
    kFactors,
    kDecayRates,
    // Of quantized layers. Each row of zero points is packed like the codes, into whole bytes.
    kCodes,
    kScales,
    kZeroPoints,
    // Of nothing in the source.
    kZeros,
    kCosines,
    kSines
  };

  Kind kind = kZeros;
  // Tensors or layers with their numbers of rows, one after the other.
  std::vector<Layer> sources;
  // If not zero, all that is repeated for each expert, and the sources take turns row by row.
  int64_t experts = 0;
  // Of quantized layers.
  int bits = 0;
  // One after the other.
  std::vector<RopeTable> tables;

  bool is_quantized() const { return bits > 0; }
  int64_t rows() const;
  int64_t repeats() const { return experts > 0 ? experts : 1; }
  // `sources` have the first expert's names.
  std::string Name(const Layer& source, int64_t expert) const;
};

// Without the tables.
std::string ToJson(const Content& content);
Content ContentFromJson(const std::string& text);

}  // namespace quarry::onnx_export
