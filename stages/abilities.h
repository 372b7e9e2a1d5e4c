#pragma once

#include <string>
#include <vector>

#include "proto/job.pb.h"

namespace quarry {

// An ability is a stage, a method or a format with its version: "tune/3". A worker gets only jobs
// for which it has all.

// From the job's stage and settings.
std::vector<std::string> AbilitiesFor(const proto::Job& job);

// This build's, each between spaces. The coordinator fetches, and workers do all else.
std::string WorkerAbilities();
std::string CoordinatorAbilities();

}  // namespace quarry
