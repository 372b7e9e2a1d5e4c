#pragma once

#include <set>
#include <string>
#include <string_view>

#include "model/checkpoint.h"
#include "proto/plan.pb.h"
#include "stages/formats/format.h"

namespace quarry {

struct Scheme {
  std::string_view name;
  int bits;
  Number number = Number::kInteger;
  // Of a float scheme. Zero: a whole row.
  uint32_t group_size = 0;
};

std::vector<std::string> SchemeNames();
// In any letter case. An unknown name is an InputError.
const Scheme& FindScheme(std::string_view name);

// The largest of 128, 64 and 32 that fits all layers.
uint32_t DefaultGroup(const Architecture& architecture);

// Whether servers fuse two sets that follow each other in a unit.
inline bool AreFused(const LayerSet& a, const LayerSet& b) { return a.routed && b.routed; }

// Fills in an output's layers from its settings, and returns the grids of those to quantize.
LayerGrids PlanLayers(const Checkpoint& checkpoint, const OutputScope& scope,
                      proto::PlannedOutput& output, std::set<std::string>& notes);

}  // namespace quarry
