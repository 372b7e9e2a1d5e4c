#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>

#include "proto/ledger.pb.h"

namespace quarry {

// What a worker says of itself.
struct WorkerInfo {
  // Unique to the process.
  std::string name;
  // Zero: unknown.
  uint64_t memory_bytes = 0;
  // Each between spaces. Empty: all.
  std::string abilities;
  bool gpu = false;
  // Part of the coordinator, and computes nothing.
  bool built_in = false;

  bool IsAble(const proto::Job& job) const;
  // And has no GPU that has proved too small for it.
  bool IsAble(const proto::Job& job, const proto::AttemptRecord& attempts) const;
};

struct Worker : WorkerInfo {
  double last_heard = 0;
  // The key of the job that it holds, if any.
  std::string job;
  // Whether its last attempt succeeded. Nothing before the first.
  std::optional<bool> did_last;
  // Jobs that it failed and others then did, since it last did one itself.
  int strikes = 0;
  // It gets no job until then. Zero: it is not set aside.
  double aside_until = 0;
};

// The workers that have been heard from lately, and which of them a job should go to.
class Roster {
 public:
  Worker& Hear(const WorkerInfo& info, double now);
  // Null if it is unknown.
  Worker* Find(const std::string& name);
  void Forget(const std::string& name);
  // Also takes back the workers whose time aside is over.
  void ForgetSilent(double since, double now);

  const std::unordered_map<std::string, Worker>& all() const { return workers_; }
  // Those that compute.
  int size() const { return computing_; }
  int gpus() const { return gpus_; }

  // Whether an able worker is as good for the job as any other. A job is left to a worker that has
  // its memory, or else the most: the need is only an estimate. Then to one that has not failed it,
  // and then, if it suits a GPU, to one with a GPU.
  bool Suits(const Worker& worker, const proto::Job& job,
             const proto::AttemptRecord& attempts) const;
  // Whether an able worker has failed neither this job nor its own last one.
  bool HasSoundWorker(const proto::Job& job, const proto::AttemptRecord& attempts) const;
  bool HasAbleWorker(const proto::Job& job, const proto::AttemptRecord& attempts) const;
  uint64_t MostMemory(const proto::Job& job, const proto::AttemptRecord& attempts) const;

 private:
  void Count(const WorkerInfo& worker, int change);

  std::unordered_map<std::string, Worker> workers_;
  int computing_ = 0;
  int gpus_ = 0;
};

}  // namespace quarry
