#pragma once

#include <string>
#include <vector>

namespace quarry {

// The GPUs that this process may use, as "cuda:0" and so on: none in a build without CUDA, or
// without a driver. An InputError if the driver is there but does not work.
std::vector<std::string> FindGpus();

}  // namespace quarry
