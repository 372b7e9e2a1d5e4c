#pragma once

#include "model/ops.h"

namespace quarry {

// Ops::Attend in tiles of queries that stay in cache. Its memory is linear in the sample length.
at::Tensor TiledAttention(const at::Tensor& qkv, const Heads& heads);

// The same without a gradient, and for long samples with most products in 16-bit integers.
at::Tensor AttentionInShorts(const at::Tensor& qkv, const Heads& heads);

// CpuOps, but with that as its Attend.
const Ops& CpuOpsAttendingInShorts();

}  // namespace quarry
