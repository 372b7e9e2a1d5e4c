#pragma once

#include <functional>

namespace quarry {

// Does the work, and prints to stderr the CUDA kernels that took most of its time.
void ProfileKernels(const std::function<void()>& work);

}  // namespace quarry
