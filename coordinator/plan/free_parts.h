#pragma once

#include <string>
#include <vector>

#include "stages/formats/format.h"

namespace quarry {

// Layers that servers fuse, that the output quantizes, and that no rule decides.
struct FreePart {
  Unit unit;
  // The first of its sets. Only routed experts have more.
  LayerSet set;
  // With its layers, block, name and weights.
  proto::Choice choice;
};

// In the order of computation, with the head last.
std::vector<FreePart> FindFreeParts(const OutputSpec& output, const Architecture& architecture);

}  // namespace quarry
