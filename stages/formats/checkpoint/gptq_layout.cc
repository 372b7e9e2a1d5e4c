#include "stages/formats/checkpoint/gptq_layout.h"

#include "quant/bit_stream.h"

namespace quarry {

std::map<std::string, TensorType> GptqLayout::Tensors(const Grid& grid, int64_t outputs,
                                                      int64_t inputs) const {
  const int64_t groups = inputs / grid.group_size;
  std::map<std::string, TensorType> types = {
      {"qweight", {"I32", {inputs * grid.bits / 32, outputs}}},
      {"qzeros", {"I32", {groups, outputs * grid.bits / 32}}},
      {"scales", {"F16", {groups, outputs}}}};
  if (group_indices_) types["g_idx"] = {"I32", {inputs}};
  return types;
}

void GptqLayout::Pack(const QuantizedLayer& layer, const Emit& emit) const {
  const auto lower = [&](uint8_t zero) -> uint8_t { return zero - zero_offset_; };
  emit("qweight", AsBytes(Transpose(layer.codes, layer.outputs)));
  emit("qzeros",
       AsBytes(PackBits(Transpose(Map(layer.zeros, lower), layer.outputs), layer.grid.bits)));
  emit("scales", AsBytes(Transpose(Map(layer.scales, EncodeHalf), layer.outputs)));
  if (!group_indices_) return;
  std::vector<int32_t> groups(layer.inputs);
  for (int64_t i = 0; i < layer.inputs; ++i) groups[i] = i / layer.grid.group_size;
  emit("g_idx", AsBytes(groups));
}

// Where a zero point is 0, GPTQModel's subtraction borrows from the next in its word, or at 3 bits
// wraps around.
std::vector<uint8_t> GptqLayout::ReadZeros(const StoredTensor& stored, int bits) const {
  const uint32_t mask = (1U << bits) - 1;
  std::vector<uint32_t> words = ReadValues<uint32_t>(stored);
  if (bits == 3) {
    const auto raise = [&](uint8_t zero) -> uint8_t { return (zero + zero_offset_) & mask; };
    return Map(UnpackBits(words, bits), raise);
  }
  for (uint32_t& word : words) word += zero_offset_ * (UINT32_MAX / mask);
  return UnpackBits(words, bits);
}

std::optional<QuantizedLayer> GptqLayout::Unpack(const TensorIndex& tensors,
                                                 const std::string& layer,
                                                 const Tiling& tiling) const {
  if (!tensors.contains(layer + ".qweight")) return std::nullopt;
  const StoredTensor codes = FindWords(tensors, layer + ".qweight");
  const StoredTensor zeros = FindWords(tensors, layer + ".qzeros");
  const int64_t words = codes.type.shape[0];
  const int64_t outputs = codes.type.shape[1];
  const int64_t groups = zeros.type.shape[0];
  const int bits = PackedBits(layer, zeros.type.shape[1], outputs);
  const int64_t inputs = words * 32 / bits;
  return QuantizedLayer{{bits, tiling.Size(inputs, groups), false},
                        outputs,
                        inputs,
                        Transpose(ReadValues<uint32_t>(codes), words),
                        Transpose(ReadFloats(FindTensor(tensors, layer + ".scales")), groups),
                        Transpose(ReadZeros(zeros, bits), groups)};
}

}  // namespace quarry
