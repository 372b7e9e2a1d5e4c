#include "stages/formats/checkpoint/layout.h"

#include "base/error.h"

namespace quarry {

StoredTensor FindTensor(const TensorIndex& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end() || found->second.type.elements() == 0)
    throw InputError("it lacks {}", name);
  return found->second;
}

StoredTensor FindWords(const TensorIndex& tensors, const std::string& name) {
  StoredTensor words = FindTensor(tensors, name);
  if (words.type.dtype != "I32" || words.type.shape.size() != 2)
    throw InputError("{} is not a matrix of 32-bit words", name);
  return words;
}

int PackedBits(const std::string& layer, int64_t words, int64_t values) {
  for (const int bits : kCodeBits) {
    if (values > 0 && words * 32 == values * bits) return bits;
  }
  throw InputError("{} does not fill whole words with codes of 2, 3, 4 or 8 bits", layer);
}

}  // namespace quarry
