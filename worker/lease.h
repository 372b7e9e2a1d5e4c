#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "rpc/client.h"

namespace quarry {

// The job has gone to another worker, or no run needs it.
class LeaseLost : public std::exception {};

// Renews a job's lease from a thread of its own, so that no long step or transfer loses it. While
// the coordinator is away the job goes on, and its news is kept.
class Lease {
 public:
  // The client is for that thread alone. After an interrupt, the job has `drain_seconds` left.
  Lease(Client& client, const proto::Assignment& assignment, double drain_seconds);

  void Report(const proto::Progress& news);

  bool IsOutOfTime();
  // Throws LeaseLost, or Interruption once the time for draining is over.
  void Check();
  // Makes one step of a transfer, again and again while it throws Unavailable. The run's status
  // says why it waits.
  void Persist(const std::function<void()>& step);

  // Sends the last news that matters. Returns whether the lease still held.
  bool End();

 private:
  void Beat();

  Client& client_;
  const proto::Assignment& assignment_;
  double drain_seconds_;
  std::optional<double> deadline_;
  std::atomic<bool> lost_ = false;
  std::mutex mutex_;
  std::condition_variable_any urgent_;
  proto::Progress news_;
  bool is_urgent_ = false;
  std::jthread beater_;
};

}  // namespace quarry
