#pragma once

#include <cstdint>

#include "model/layers.h"

namespace quarry {

// How work is sliced, and what it costs. Slices depend on shapes alone, so that every worker sums
// in the same order.

// The number of weights in a unit's layer sets.
int64_t UnitWeights(const Architecture& architecture, const Unit& unit);

// The floating-point operations of a unit's forward pass over one sample.
double ForwardCost(const Architecture& architecture, const Unit& unit, int64_t tokens);

// Makes this process take one sample at a time, or part of one where it can, and keep nothing that
// it can compute again. For a job that has run out of memory: its sums then differ in their last
// bits.
void SetFrugal(bool frugal);
bool IsFrugal();

// Jobs take samples a slice at a time. It takes a long one to keep a device busy.
int64_t SliceSamples(int64_t tokens, bool on_device = false);
// Of a slice's rows, how many at a time a gradient step takes through an MLP.
int64_t MlpRows(int64_t rows);
// Samples in a forward pass. Experts are loaded anew for each slice, so theirs are long.
int64_t ForwardSamples(const Unit& unit, int64_t tokens, bool on_device = false);

// Up to this many attention weights are kept for a backward pass. More are computed again.
int64_t KeptAttentionWeights();

// Experts are loaded and multiplied in groups of at most this many weights and rows, or alone.
inline constexpr int64_t kGroupWeights = 1 << 25;
inline constexpr int64_t kGroupRows = 1 << 14;

// The tune jobs among which a block's routed experts are dealt, in runs.
int64_t ExpertJobs(const Architecture& architecture, int64_t block);

// The samples, and their length, on which the range of a model's activations is measured.
inline constexpr int64_t kRangeSamples = 4;
inline constexpr int64_t kRangeTokens = 64;

// The memory of one slice's activations in a layer set and what follows it.
uint64_t SliceBytes(const Architecture& architecture, const Unit& unit, const LayerSet& set,
                    int64_t tokens);
// The memory of a forward pass over some samples.
uint64_t ForwardBytes(const Architecture& architecture, const Unit& unit, int64_t samples,
                      int64_t tokens);

// Eval takes logits for so many positions and tokens of the vocabulary at a time. An ONNX graph
// gives whole rows, of at most kGraphLogits values together.
inline constexpr int64_t kHeadPositions = 2048;
inline constexpr int64_t kVocabularyRange = 2304;
inline constexpr int64_t kGraphLogits = 1 << 25;
// The memory of that, for one model.
uint64_t HeadBytes(const Architecture& architecture);

// The memory of what the model remembers of one sample while it writes it, and how many samples it
// writes at once.
uint64_t SamplingBytes(const Architecture& architecture, int64_t tokens);
int64_t SamplingBatch(const Architecture& architecture, int64_t tokens);

}  // namespace quarry
