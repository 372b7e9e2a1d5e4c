#include "worker/worker.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <format>
#include <system_error>

#include "base/interrupt.h"
#include "proto/stage.pb.h"
#include "worker/channel.h"
#include "worker/memory.h"
#include "worker/process.h"

namespace quarry {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kHeartbeat(250);

std::array<int, 2> SocketPair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot make a socket");
  }
  return ends;
}

struct Child {
  explicit Child(const WorkerOptions& options, std::array<int, 2> ends = SocketPair())
      : channel(ends[0]),
        process(SiblingProgram("quarry-stage"),
                {std::to_string(options.threads), std::to_string(options.save_seconds),
                 std::to_string(options.limit_memory ? options.memory_bytes : 0)},
                Channel(ends[1]).socket()) {}

  // `kills` is what OutOfMemoryKills gave when its job began.
  proto::Outcome Death(uint64_t kills) {
    const Process::Exit exit = process.Wait(std::chrono::seconds(1));
    proto::Outcome outcome;
    if (!exit.by_signal) {
      outcome.set_crash(std::format("its process exited with status {}", exit.code));
    } else if (exit.code == SIGKILL && OutOfMemoryKills() > kills) {
      outcome.set_out_of_memory(true);
    } else {
      outcome.set_crash(std::format("its process died of SIG{}", sigabbrev_np(exit.code)));
    }
    return outcome;
  }

  Channel channel;
  Process process;
};

class Worker {
 public:
  Worker(Client& client, const WorkerOptions& options) : client_(client), options_(options) {}

  void Run() {
    const std::string name = WorkerName(getpid());
    while (Interrupted() == 0) {
      // Started ahead of the claim, so that it loads its libraries meanwhile.
      if (!child_ || child_->process.Poll()) child_ = std::make_unique<Child>(options_);
      proto::ClaimReply reply;
      Persist([&] { reply = client_.Claim(name, options_.memory_bytes); });
      if (!reply.has_assignment()) continue;
      const std::optional<proto::Outcome> outcome = Attempt(reply.assignment());
      if (!outcome || outcome->has_crash() || outcome->has_released() ||
          outcome->has_out_of_memory()) {
        child_.reset();
      }
      if (outcome) Persist([&] { client_.Finish(reply.assignment(), *outcome); });
    }
  }

 private:
  // Nothing if the lease was lost.
  std::optional<proto::Outcome> Attempt(const proto::Assignment& assignment) {
    proto::Progress news;
    proto::Outcome outcome;
    const uint64_t kills = OutOfMemoryKills();
    bool alive = child_->channel.Send(assignment);
    for (auto next_beat = Clock::now() + kHeartbeat;;) {
      if (alive && child_->channel.Ready(std::chrono::milliseconds(20))) {
        proto::StageEvent event;
        alive = child_->channel.Receive(event);
        news.MergeFrom(event.progress());
        outcome = event.outcome();
      } else if (Interrupted() != 0) {
        outcome.set_released(true);
      }
      if (!alive) outcome = child_->Death(kills);

      const bool ended = outcome.kind_case() != proto::Outcome::KIND_NOT_SET;
      if (Clock::now() >= next_beat || news.has_saved_state() || (ended && !news.log().empty())) {
        if (!Beat(assignment, news)) return std::nullopt;
        next_beat = Clock::now() + kHeartbeat;
      }
      if (ended) return outcome;
    }
  }

  // While the coordinator is away the job goes on, and its news is kept for the next beat.
  bool Beat(const proto::Assignment& assignment, proto::Progress& news) {
    try {
      const bool held = client_.Heartbeat(assignment, news);
      news.Clear();
      return held;
    } catch (const Unavailable&) {
      return true;
    } catch (const Interruption&) {
      return true;
    }
  }

  Client& client_;
  WorkerOptions options_;
  std::unique_ptr<Child> child_;
};

}  // namespace

std::string WorkerName(pid_t process) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return std::format("{}:{}", host.data(), process);
}

void RunWorker(Client& client, const WorkerOptions& options) { Worker(client, options).Run(); }

}  // namespace quarry
