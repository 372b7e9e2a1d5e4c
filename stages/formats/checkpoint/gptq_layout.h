#pragma once

#include "stages/formats/checkpoint/layout.h"

namespace quarry {

// qweight, qzeros and scales, with the outputs along the last axis.
class GptqLayout final : public Layout {
 public:
  // The original format stores each zero point less one, and the group of each input.
  GptqLayout(int zero_offset, bool group_indices)
      : zero_offset_(zero_offset), group_indices_(group_indices) {}

  std::map<std::string, TensorType> Tensors(const Grid& grid, int64_t outputs,
                                            int64_t inputs) const override;
  void Pack(const QuantizedLayer& layer, const Emit& emit) const override;
  std::optional<QuantizedLayer> Unpack(const TensorIndex& tensors, const std::string& layer,
                                       const Tiling& tiling) const override;

 private:
  std::vector<uint8_t> ReadZeros(const StoredTensor& stored, int bits) const;

  int zero_offset_;
  bool group_indices_;
};

}  // namespace quarry
