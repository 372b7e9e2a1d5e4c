#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <mutex>
#include <stop_token>

#include "coordinator/scheduler.h"

namespace quarry {

// Takes requests from any thread to the scheduler, on one thread. All those of a turn share one
// commit, and none is answered before it.
class Desk {
 public:
  struct Request {
    // Returns false to be tried again in later turns, which it must not do if `is_last`.
    std::function<bool(Scheduler& scheduler, bool is_last)> attempt;
    // Given what `attempt` threw, if anything.
    std::function<void(const std::exception_ptr& error)> answer;
    // For how long it may be tried.
    double patience = 0;
    // It need not be tried again while no job is ready.
    bool wants_job = false;
  };

  Desk(Scheduler& scheduler, Scheduler::Clock clock)
      : scheduler_(scheduler), clock_(std::move(clock)) {}

  void Post(Request request);
  // Posts it, waits for the answer, and throws what it threw.
  void Await(const std::function<bool(Scheduler&, bool is_last)>& attempt, double patience);
  void Call(const std::function<void(Scheduler&)>& use);

  // Throws only if the ledger or the store fails.
  void Turn();
  // Takes turns until asked to stop. From then on, every request is answered with Unavailable. A
  // failed turn ends the process, whose memory is ahead of its disk; a restart goes on from that.
  void Serve(const std::stop_token& stop);

 private:
  struct Waiting {
    Request request;
    double deadline;
    std::exception_ptr error;
    double rests_until = 0;
  };

  bool Try(Waiting& waiting, double now);

  Scheduler& scheduler_;
  Scheduler::Clock clock_;
  std::list<Waiting> held_;
  double next_tick_ = 0;

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::list<Waiting> inbox_;
  bool closed_ = false;
};

}  // namespace quarry
