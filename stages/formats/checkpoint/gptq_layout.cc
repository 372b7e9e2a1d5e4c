#include "stages/formats/checkpoint/gptq_layout.h"

#include "base/error.h"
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

std::optional<QuantizedLayer> GptqLayout::Unpack(const TensorIndex& tensors,
                                                 const std::string& layer) const {
  if (!tensors.contains(layer + ".qweight")) return std::nullopt;
  const StoredTensor& codes = tensors.at(layer + ".qweight");
  const StoredTensor& zeros = tensors.at(layer + ".qzeros");
  const int64_t words = codes.type.shape.at(0);
  const int64_t outputs = codes.type.shape.at(1);
  const int64_t groups = zeros.type.shape.at(0);
  const auto bits = static_cast<int>(zeros.type.shape.at(1) * 32 / outputs);
  if (bits < 2 || bits > 8) throw InputError("{} is not packed in 2 to 8 bits", layer);
  const int64_t inputs = words * 32 / bits;
  const auto raise = [&](uint8_t zero) -> uint8_t { return zero + zero_offset_; };
  return QuantizedLayer{
      {bits, inputs / groups, false},
      outputs,
      inputs,
      Transpose(ReadValues<uint32_t>(codes), words),
      Transpose(ReadFloats(tensors.at(layer + ".scales")), groups),
      Map(Transpose(UnpackBits(ReadValues<uint32_t>(zeros), bits), groups), raise)};
}

}  // namespace quarry
