#pragma once

#include <cstdint>
#include <functional>

#include "proto/plan.pb.h"

namespace quarry {

struct Cluster {
  int workers = 1;
  // The time that a job computes.
  std::function<double(const proto::Job&)> seconds;
  // Of the one link to the store, which all workers share. A job fetches its source weights and
  // the inputs that its worker lacks, computes, and stores its results, with no overlap.
  double bytes_per_second = 0;
};

struct Simulated {
  double seconds = 0;
  uint64_t moved_bytes = 0;
  // The most that transient results took at one time.
  uint64_t transient_bytes = 0;
};

// Runs a plan through the real scheduler, on a simulated clock. Throws if the run stalls.
Simulated Simulate(const proto::Plan& plan, const Cluster& cluster);

}  // namespace quarry
