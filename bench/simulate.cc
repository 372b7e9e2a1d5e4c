// simulate MEASURED_RECIPE ITS_LOG RECIPE BYTES_PER_SECOND: how RECIPE scales with workers, if each
// stage works at the pace that it had in the log.

#include <format>
#include <iostream>
#include <limits>

#include "bench/simulation.h"
#include "coordinator/pace.h"
#include "coordinator/plan/planner.h"
#include "recipe/recipe.h"

namespace quarry {
namespace {

proto::Plan Preview(const fs::path& recipe) { return MakePlan(LoadRecipe(recipe, {}), {}); }

Pace ReadPace(const proto::Plan& plan, const std::string& log) {
  Pace pace;
  for (const proto::Job& job : plan.jobs()) {
    const std::string line = std::format("Z {}: done in ", job.label());
    if (const size_t at = log.find(line); at != std::string::npos) {
      pace.Add(job.stage(), job.cost(), std::stod(log.substr(at + line.size(), 16)));
    }
  }
  return pace;
}

void Report(const Pace& pace, const proto::Plan& plan, double bytes_per_second) {
  const auto seconds = [&](const proto::Job& job) {
    return pace.Seconds({{job.stage(), job.cost()}}, std::numeric_limits<double>::max()).value();
  };
  // One worker is spared all transfers, as if the store were in its memory.
  const double alone = Simulate(plan, {1, seconds, std::numeric_limits<double>::max()}).seconds;
  std::cout << std::format("   1 worker  {:7.1f} s\n", alone);
  for (const int workers : {2, 4, 8, 16, 32}) {
    const Simulated run = Simulate(plan, {workers, seconds, bytes_per_second});
    std::cout << std::format("  {:2} workers {:7.1f} s  {:5.2f}x  {:5.1f} GB moved\n", workers,
                             run.seconds, alone / run.seconds,
                             static_cast<double>(run.moved_bytes) / 1e9);
  }
}

}  // namespace
}  // namespace quarry

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "simulate is started by `./dev bench workers`\n";
    return 2;
  }
  try {
    using quarry::Preview;
    quarry::Report(quarry::ReadPace(Preview(argv[1]), quarry::ReadFile(argv[2])), Preview(argv[3]),
                   std::stod(argv[4]));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "simulate: " << error.what() << '\n';
    return 1;
  }
}
