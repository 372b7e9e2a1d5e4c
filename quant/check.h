#pragma once

#include <string>
#include <vector>

#include "quant/backend.h"

namespace quarry {

// How far one result on a device lies from the CPU's, as a share of its size.
struct Difference {
  std::string name;
  double found;
  double allowed;
};

// Runs each of the backend's kernels, and the CPU's, on the same small random input.
std::vector<Difference> CompareWithCpu(const Backend& backend);

// Throws, with their names, if any of those differ by more than is allowed. The CPU passes at once.
void CheckBackend(const Backend& backend);

}  // namespace quarry
