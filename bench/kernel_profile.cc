#include "bench/kernel_profile.h"

#include <torch/csrc/autograd/profiler_kineto.h>

#include <algorithm>
#include <format>
#include <iostream>
#include <map>
#include <ranges>

namespace quarry {

void ProfileKernels(const std::function<void()>& work) {
  namespace profiler = torch::profiler::impl;
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  const std::set<profiler::ActivityType> activities = {profiler::ActivityType::CUDA};
  torch::autograd::profiler::prepareProfiler(config, activities);
  torch::autograd::profiler::enableProfiler(config, activities);
  work();
  const auto result = torch::autograd::profiler::disableProfiler();

  // Milliseconds and calls.
  std::map<std::string, std::pair<double, int>> kernels;
  for (const auto& event : result->events()) {
    if (event.deviceType() != c10::DeviceType::CUDA) continue;
    for (const std::string& name : {event.name(), std::string("all")}) {
      kernels[name].first += static_cast<double>(event.durationNs()) / 1e6;
      ++kernels[name].second;
    }
  }
  std::multimap<double, std::string, std::greater<>> lines;
  for (const auto& [name, cost] : kernels) {
    lines.emplace(cost.first,
                  std::format("{:9.1f} ms {:7} {:.200}\n", cost.first, cost.second, name));
  }
  for (const auto& [time, line] : lines | std::views::take(40)) std::cerr << line;
}

}  // namespace quarry
