#include "model/sizes.h"

#include <algorithm>

namespace quarry {
namespace {

constexpr int64_t kSliceTokens = 1024;
constexpr int64_t kDeviceSliceTokens = 16384;

bool is_frugal = false;

int64_t SamplesIn(int64_t limit, int64_t tokens) {
  return is_frugal ? 1 : std::max<int64_t>(1, limit / tokens);
}

}  // namespace

int64_t UnitWeights(const Architecture& a, const Unit& unit) {
  if (unit.span == Unit::kExperts) {
    return 3 * a.width * (a.experts.count * a.experts.width + a.experts.shared_width);
  }
  int64_t sum = 0;
  for (const LayerSet& set : LayerSets(a, unit)) sum += set.weights();
  return sum;
}

double ForwardCost(const Architecture& a, const Unit& unit, int64_t tokens) {
  int64_t products = UnitWeights(a, unit);
  if (unit.span == Unit::kExperts) {
    products = 3 * a.width * (a.experts.active * a.experts.width + a.experts.shared_width);
  } else if (unit.span == Unit::kBlock || unit.span == Unit::kMixer) {
    products += a.mixing[unit.block] == Mixing::kDelta ? 8 * a.delta.key_width * a.delta.values()
                                                       : tokens * a.heads * a.head_width;
  }
  return 2.0 * static_cast<double>(tokens) * static_cast<double>(products);
}

void SetFrugal(bool frugal) { is_frugal = frugal; }

bool IsFrugal() { return is_frugal; }

int64_t SliceSamples(int64_t tokens, bool on_device) {
  return SamplesIn(on_device ? kDeviceSliceTokens : kSliceTokens, tokens);
}

int64_t MlpRows(int64_t rows) { return is_frugal ? std::min<int64_t>(rows, 128) : rows; }

int64_t ForwardSamples(const Unit& unit, int64_t tokens, bool on_device) {
  return unit.span == Unit::kExperts ? SamplesIn(kGroupRows, tokens)
                                     : SliceSamples(tokens, on_device);
}

int64_t ExpertJobs(const Architecture& a, int64_t block) {
  // Each takes about this many weights, or one expert.
  constexpr int64_t kJobWeights = 1 << 27;
  return std::min(a.experts.count,
                  1 + a.experts.count * UnitWeights(a, {block, Unit::kExpert}) / kJobWeights);
}

int64_t KeptAttentionWeights() { return is_frugal ? 0 : 1 << 25; }

uint64_t SliceBytes(const Architecture& a, const Unit& unit, const LayerSet& set, int64_t tokens) {
  // Mixers make several copies of what they are given.
  int64_t copies = 1;
  if (set.role == LayerSet::kIntoMixer) {
    copies = a.mixing[unit.block] == Mixing::kDelta ? 5 : a.gated_attention ? 4 : 2;
  }
  return (set.inputs + copies * set.outputs()) * tokens * SliceSamples(tokens) * sizeof(float);
}

uint64_t ForwardBytes(const Architecture& a, const Unit& unit, int64_t samples, int64_t tokens) {
  if (unit.span != Unit::kExperts) {
    uint64_t slice = 0;
    for (const LayerSet& set : LayerSets(a, unit)) {
      slice = std::max(slice, SliceBytes(a, unit, set, tokens));
    }
    return 5 * UnitWeights(a, unit) + 3 * slice / 2;
  }
  const int64_t weights = std::max(std::min(UnitWeights(a, unit), kGroupWeights),
                                   UnitWeights(a, {unit.block, Unit::kExpert}));
  const int64_t rows = tokens * std::min(samples, ForwardSamples(unit, tokens));
  const int64_t grouped = rows * a.experts.active / a.experts.count *
                          (weights / UnitWeights(a, {unit.block, Unit::kExpert}));
  return sizeof(float) * (weights + rows * 5 * a.width + grouped * 3 * a.experts.width);
}

uint64_t HeadBytes(const Architecture& a) {
  return sizeof(float) *
         (kHeadPositions * kVocabularyRange + 2 * (kHeadPositions + kVocabularyRange) * a.width);
}

uint64_t SamplingBytes(const Architecture& a, int64_t tokens) {
  int64_t values = 0;
  for (int64_t block = 0; block < a.blocks; ++block) {
    values += a.mixing[block] == Mixing::kDelta ? a.delta.key_width * a.delta.values()
                                                : 2 * tokens * a.kv_heads * a.head_width;
  }
  return values * sizeof(float);
}

int64_t SamplingBatch(const Architecture& architecture, int64_t tokens) {
  constexpr uint64_t kBudget = 1'600'000'000;
  if (is_frugal) return 4;
  return std::clamp<int64_t>(kBudget / SamplingBytes(architecture, tokens), 8, 64);
}

}  // namespace quarry
