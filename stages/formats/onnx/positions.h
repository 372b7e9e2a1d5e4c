#pragma once

#include "stages/formats/onnx/builder.h"

namespace quarry::onnx_export {

// What attention knows of where its tokens are.

// Adds the mask and the positions as inputs, and all that blocks of these kinds share of them. The
// other functions only name that, so they serve any part of the graph.
void AddPositions(const Builder& b, const std::set<Mixing>& kinds);

// For GroupQueryAttention: each sequence's length less one, and the longest one's length.
inline constexpr const char* kLastPositions = "/model/attention_mask/last_positions";
inline constexpr const char* kTotalLength = "/model/attention_mask/total_length";

// For MultiHeadAttention: [batch, 1, sequence, total], to add to the scores.
Value ScoreBias(Mixing kind);

// The cosines and the sines.
Values RopeTables(const Builder& b, Mixing kind);

// RoPE as a node of its own.
Value Rotate(const Builder& b, const std::string& scope, Mixing kind, const Value& x,
             int64_t heads);

}  // namespace quarry::onnx_export
