#pragma once

#include <string_view>

#include "quant/grid.h"
#include "stages/formats/table/encoding.h"

namespace quarry::mlc {

// What an output's `type` names.
struct Type {
  std::string_view name;
  // Zero: the weights stay in float.
  int bits;
  int64_t group_size;
  // The model computes in fp16, and not in fp32.
  bool half;

  Grid grid() const { return {.bits = bits, .group_size = group_size, .balanced = true}; }
  std::string_view dtype() const { return half ? "float16" : "float32"; }
};

// In any letter case. An unknown name is an InputError.
const Type& FindType(std::string_view name);

// Of a quantized type. Its planes are `q_weight` and `q_scale`.
const table::Encoding& EncodingOf(const Type& type);

}  // namespace quarry::mlc
