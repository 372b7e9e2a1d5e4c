#include "worker/lease.h"

#include "base/clock.h"
#include "base/interrupt.h"
#include "proto/outcome.h"

namespace quarry {

Lease::Lease(Client& client, const proto::Assignment& assignment, double drain_seconds)
    : client_(client),
      assignment_(assignment),
      drain_seconds_(drain_seconds),
      beater_([this](const std::stop_token& stop) {
        constexpr std::chrono::milliseconds kHeartbeat(300);
        while (!lost_) {
          std::unique_lock lock(mutex_);
          urgent_.wait_for(lock, stop, kHeartbeat,
                           [&] { return std::exchange(is_urgent_, false); });
          lock.unlock();
          if (stop.stop_requested()) return;
          Beat();
        }
      }) {}

void Lease::Report(const proto::Progress& news) {
  const std::scoped_lock lock(mutex_);
  news_.MergeFrom(news);
  if (!news.has_saved_state()) return;
  is_urgent_ = true;
  urgent_.notify_one();
}

void Lease::Beat() {
  proto::Progress sent;
  {
    const std::scoped_lock lock(mutex_);
    sent.Swap(&news_);
  }
  try {
    lost_ = !client_.Heartbeat(assignment_, sent);
  } catch (const InputError&) {
    // Its token no longer serves, which the next claim will say.
    lost_ = true;
  } catch (const std::exception&) {
    const std::scoped_lock lock(mutex_);
    sent.MergeFrom(news_);
    news_.Swap(&sent);
  }
}

bool Lease::IsOutOfTime() {
  if (Interrupted() == 0) return false;
  if (!deadline_) deadline_ = NowSeconds() + drain_seconds_;
  return NowSeconds() >= *deadline_;
}

void Lease::Check() {
  if (lost_) throw LeaseLost();
  if (IsOutOfTime()) throw Interruption();
}

void Lease::Persist(const std::function<void()>& step) {
  proto::Progress news;
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(250))) {
    Check();
    try {
      step();
      break;
    } catch (const Unavailable& error) {
      // The first reason stands, so that one outage makes one line in the log.
      if (!news.has_waiting()) news.set_waiting(Sendable(error.what()));
      Report(news);
    }
  }
  if (news.has_waiting()) news.set_waiting("");
  news.set_transferred(true);
  Report(news);
}

bool Lease::End() {
  beater_ = {};
  if (!lost_ && (!news_.log().empty() || news_.has_saved_state())) Beat();
  return !lost_;
}

}  // namespace quarry
