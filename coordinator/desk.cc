#include "coordinator/desk.h"

#include <cstdlib>
#include <future>
#include <iostream>

#include "base/error.h"

namespace quarry {
namespace {

constexpr double kTickSeconds = 0.1;

std::exception_ptr Closed() {
  return std::make_exception_ptr(Unavailable("the coordinator is stopping"));
}

}  // namespace

void Desk::Post(Request request) {
  std::unique_lock lock(mutex_);
  if (closed_) {
    lock.unlock();
    return request.answer(Closed());
  }
  const double deadline = clock_() + request.patience;
  inbox_.push_back({std::move(request), deadline});
  lock.unlock();
  posted_.notify_one();
}

void Desk::Await(const std::function<bool(Scheduler&, bool)>& attempt, double patience) {
  const auto answered = std::make_shared<std::promise<void>>();
  Post({attempt,
        [answered](const std::exception_ptr& error) {
          error ? answered->set_exception(error) : answered->set_value();
        },
        patience});
  answered->get_future().get();
}

void Desk::Call(const std::function<void(Scheduler&)>& use) {
  Await(
      [&](Scheduler& scheduler, bool) {
        use(scheduler);
        return true;
      },
      0);
}

bool Desk::Try(Waiting& waiting, double now) {
  try {
    return waiting.request.attempt(scheduler_, now >= waiting.deadline);
  } catch (const LedgerError&) {
    throw;
  } catch (const std::exception&) {
    waiting.error = std::current_exception();
    return true;
  }
}

void Desk::Turn() {
  std::list<Waiting> fresh;
  {
    const std::scoped_lock lock(mutex_);
    fresh.swap(inbox_);
  }
  const double now = clock_();
  std::list<Waiting> done;
  for (auto next = fresh.begin(); next != fresh.end();) {
    const auto own = next++;
    if (Try(*own, now)) done.splice(done.end(), fresh, own);
  }
  held_.splice(held_.end(), fresh);
  // After the news, which may have queued up behind a slow commit.
  if (now >= next_tick_) {
    next_tick_ = now + kTickSeconds;
    scheduler_.Tick();
  }
  bool has_jobs = scheduler_.HasReadyJobs();
  for (auto next = held_.begin(); next != held_.end();) {
    const auto own = next++;
    if (own->request.wants_job && (!has_jobs || now < own->rests_until) && now < own->deadline)
      continue;
    if (!Try(*own, now)) {
      // The ready jobs do not suit it. Many such claims must not take up every turn.
      own->rests_until = now + 1e-3 * static_cast<double>(held_.size());
      continue;
    }
    done.splice(done.end(), held_, own);
    has_jobs = scheduler_.HasReadyJobs();
  }
  scheduler_.Commit();
  for (const Waiting& waiting : done) waiting.request.answer(waiting.error);
}

void Desk::Serve(const std::stop_token& stop) {
  try {
    while (!stop.stop_requested()) {
      Turn();
      std::unique_lock lock(mutex_);
      posted_.wait_for(lock, stop,
                       std::chrono::duration<double>(scheduler_.HasReadyJobs() ? kTickSeconds / 5
                                                                               : kTickSeconds),
                       [&] { return !inbox_.empty(); });
    }
  } catch (const std::exception& error) {
    std::cerr << "quarry: " << error.what() << "; mend that and start again to go on\n";
    std::_Exit(1);
  }
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    held_.splice(held_.end(), inbox_);
  }
  for (const Waiting& waiting : std::exchange(held_, {})) waiting.request.answer(Closed());
}

}  // namespace quarry
