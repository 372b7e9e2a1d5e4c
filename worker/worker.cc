#include "worker/worker.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <format>
#include <system_error>

#include "base/clock.h"
#include "base/crash_point.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "hub/dataset_pieces.h"
#include "proto/outcome.h"
#include "proto/stage.pb.h"
#include "worker/channel.h"
#include "worker/memory.h"
#include "worker/process.h"
#include "worker/supply.h"

namespace quarry {
namespace {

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
                 std::to_string(options.limit_memory ? options.memory_bytes : 0), options.device},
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

  // Returns once it has checked its device, or once interrupted.
  void AwaitCheck(const std::string& device) {
    // The driver may have to compile the kernels first.
    constexpr double kPatience = 900;
    const double end = NowSeconds() + kPatience;
    const uint64_t kills = OutOfMemoryKills();
    while (Interrupted() == 0 && !channel.Ready(std::chrono::milliseconds(20))) {
      if (NowSeconds() > end) throw std::runtime_error(device + " hangs in its check");
    }
    proto::StageEvent event;
    if (Interrupted() != 0) return;
    const proto::Outcome outcome = channel.Receive(event) ? event.outcome() : Death(kills);
    if (outcome.has_result() || Interrupted() != 0) return;
    if (outcome.has_invalid_input()) throw InputError("{}", outcome.invalid_input());
    if (outcome.has_failure()) throw std::runtime_error(outcome.failure());
    throw std::runtime_error(std::format("{} failed its check: {}", device,
                                         outcome.has_crash() ? outcome.crash() : "out of memory"));
  }

  Channel channel;
  Process process;
};

class Claimer {
 public:
  Claimer(Client& client, const WorkerOptions& options)
      : client_(client),
        beats_(client),
        options_(options),
        depot_{{options.cache, options.cache_limit}} {
    client.SetDrain(options.drain_seconds);
    claim_.set_worker(options.name);
    claim_.set_memory_bytes(options.memory_bytes);
    claim_.set_abilities(options.abilities);
    claim_.set_gpu(options.device != "cpu");
  }

  void Run() {
    double busy_at = NowSeconds();
    const auto is_idle = [&] {
      return options_.idle_seconds > 0 && NowSeconds() > busy_at + options_.idle_seconds;
    };
    while (Interrupted() == 0 && !is_idle()) {
      if (!child_ || child_->process.Poll()) {
        // Started ahead of the claim, so that on a CPU it loads its libraries meanwhile.
        child_ = std::make_unique<Child>(options_);
        if (claim_.gpu()) {
          child_->AwaitCheck(options_.device);
          busy_at = NowSeconds();
          continue;
        }
      }
      proto::ClaimReply reply;
      Persist([&] {
        if (!is_idle()) reply = client_.Claim(claim_);
      });
      if (!reply.has_assignment()) continue;
      Do(reply.assignment());
      busy_at = NowSeconds();
    }
  }

 private:
  void Do(const proto::Assignment& assignment) {
    Note(assignment, "claimed");
    Lease lease(beats_, assignment, options_.drain_seconds);
    const proto::Outcome outcome = Attempt(assignment, lease);
    if (!outcome.has_result()) child_.reset();
    const bool held = lease.End();
    CrashPoint("before-finish");
    bool accepted = false;
    const auto finish = [&] { accepted = client_.Finish(assignment, outcome); };
    // A result is worth all the time that is left for draining.
    while (held && !Persist(finish) && outcome.has_result() && !lease.IsOutOfTime()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    }
    CrashPoint("after-finish");
    const auto* kind = proto::Outcome::GetDescriptor()->FindFieldByNumber(outcome.kind_case());
    Note(assignment, accepted && kind != nullptr
                         ? std::format("ended with {}", std::string(kind->name()))
                         : "was not handed in");
    if (!outcome.has_no_room()) return;
    depot_.cache.Trim(0);
    Sleep(std::chrono::seconds(2));
  }

  // Of no kind if the lease was lost.
  proto::Outcome Attempt(const proto::Assignment& assignment, Lease& lease) {
    proto::Outcome outcome;
    try {
      try {
        Supply supply(assignment, client_, depot_, lease);
        outcome = Compute(assignment, supply, lease);
        if (outcome.has_result()) supply.Send(outcome.result());
      } catch (const DamagedBlob& error) {
        // If the coordinator agrees, it takes the lease back, and this failure is not counted.
        lease.Persist([&] { client_.CheckBlob(error.blob()); });
        throw;
      }
    } catch (const LeaseLost&) {
      outcome.Clear();
    } catch (const Interruption&) {
      outcome.set_released(true);
    } catch (const std::exception& error) {
      outcome = OutcomeOf(error);
    }
    return outcome;
  }

  proto::Outcome Compute(proto::Assignment assignment, Supply& supply, Lease& lease) {
    assignment.set_store(supply.store().root());
    for (const proto::SourceFile& file : assignment.job().sources()) {
      if (IsReadInPieces(file)) continue;
      (*assignment.mutable_source_paths())[file.digest()] = supply.Bring(file);
    }
    const uint64_t kills = OutOfMemoryKills();
    bool alive = child_->channel.Send(assignment);
    for (bool draining = false; alive;) {
      lease.Check();
      if (Interrupted() != 0 && !std::exchange(draining, true)) child_->process.Signal(SIGTERM);
      if (!child_->channel.Ready(std::chrono::milliseconds(20))) continue;
      proto::StageEvent event;
      alive = child_->channel.Receive(event);
      if (event.has_outcome()) return event.outcome();
      if (event.has_need() || event.has_need_piece()) {
        proto::Supplied supplied;
        if (event.has_need()) supplied.set_path(supply.Bring(event.need()));
        if (event.has_need_piece()) supplied.set_piece(supply.Bring(event.need_piece()));
        alive = child_->channel.Send(supplied);
      }
      const bool saved = event.progress().has_saved_state();
      if (saved) supply.SendState(event.progress().saved_state());
      lease.Report(event.progress());
      if (saved && draining) throw Interruption();
    }
    // A signal to all of a job's processes may have come before the child was ready for it.
    if (Interrupted() != 0) throw Interruption();
    return child_->Death(kills);
  }

  void Note(const proto::Assignment& assignment, const std::string& text) const {
    if (options_.on_note) options_.on_note(assignment.job().label() + ": " + text);
  }

  Client& client_;
  Client beats_;
  WorkerOptions options_;
  proto::ClaimRequest claim_;
  Depot depot_;
  std::unique_ptr<Child> child_;
};

}  // namespace

std::string NewWorkerName() {
  std::array<char, 128> host{};
  gethostname(host.data(), host.size() - 1);
  // A restarted container has its old host name and process id.
  return std::format("{}:{}", host.data(), RandomHex(4));
}

void RunWorker(Client& client, const WorkerOptions& options) { Claimer(client, options).Run(); }

}  // namespace quarry
