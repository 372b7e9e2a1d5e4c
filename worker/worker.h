#pragma once

#include <cstdint>
#include <string>

#include "rpc/client.h"

namespace quarry {

struct WorkerOptions {
  std::string name;
  // As libtorch names it.
  std::string device = "cpu";
  int threads = 1;
  // The least time between a job's saves of its state.
  double save_seconds = 60;
  // What the coordinator is told that jobs may use, and whether they are held to it.
  uint64_t memory_bytes = 0;
  bool limit_memory = false;
  // See stages/abilities.h.
  std::string abilities;
  fs::path cache;
  uint64_t cache_limit = 0;
  // Once interrupted, how long a job may take to save its state or to end.
  double drain_seconds = 0;
  // It stops after this long without a job. Zero: never.
  double idle_seconds = 0;
  // Hears what becomes of each job.
  std::function<void(const std::string& line)> on_note;
};

// One that no other process has.
std::string NewWorkerName();

// Claims jobs and runs each in a long-lived quarry-stage child, whose death costs one attempt.
// Outlasts a coordinator's restart. Returns once idle, or once interrupted, having handed back its
// job. Throws, before it claims a job, if its device is absent or fails its check.
void RunWorker(Client& client, const WorkerOptions& options);

}  // namespace quarry
