// The real desk and scheduler under lost, repeated and late messages, and crashes on both sides.
// QUARRY_SEED=N replays one history.

#include <gtest/gtest.h>

#include <random>

#include "base/text.h"
#include "bench/memory_ledger.h"
#include "coordinator/desk.h"
#include "tests/unit/plans.h"

namespace quarry {
namespace {

class MemoryStore final : public Store {
 public:
  proto::Blob Put(const std::string& name) {
    proto::Blob blob;
    blob.set_digest(*blobs_.insert(name).first);
    return blob;
  }

  bool Has(const proto::Blob& blob) const override { return blobs_.contains(blob.digest()); }
  void Remove(const proto::Blob& blob) const override { blobs_.erase(blob.digest()); }
  std::string Read(const proto::Blob& blob, uint64_t /*offset*/) const override {
    return blob.digest();
  }
  std::vector<proto::Blob> ListOlder(double /*seconds*/) const override { return {}; }
  uint64_t FreeBytes() const override { return 1000; }
  std::string location() const override { return "memory"; }

 private:
  mutable std::set<std::string> blobs_;
};

// Fails a commit when told to, before or after it has become durable.
class FailingLedger final : public Ledger {
 public:
  void Scan(const std::string& prefix, const std::string& from,
            const Visitor& visit) const override {
    disk_.Scan(prefix, from, visit);
  }

  void Commit(const Batch& batch) override {
    const std::optional<bool> lands = std::exchange(next_fails_after_landing, std::nullopt);
    if (lands.value_or(true)) disk_.Commit(batch);
    if (lands) throw LedgerError("the power failed");
  }

  std::optional<bool> next_fails_after_landing;

 private:
  MemoryLedger disk_;
};

class History {
 public:
  explicit History(int seed) : random_(seed) {
    Restart();
    const int blocks = 2 + Draw(3);
    scheduler_->Start("a", ChainPlan(blocks));
    scheduler_->Start("b", ChainPlan(blocks, "x"));
    scheduler_->Commit();
    for (Machine& machine : machines_) Reboot(machine);
  }

  // Throws at the first broken promise.
  void Play() {
    for (int step = 0; step < 120; ++step) Step();
    faulty_ = false;
    ledger_.next_fails_after_landing.reset();
    for (int step = 0; scheduler_->Count().runs > 0; ++step) {
      Require(step < 500, "the runs do not end once the faults have");
      Step();
    }
    Restart();
    for (const char* run : {"a", "b"})
      Require(scheduler_->Status(run).state() == proto::RunStatus::DONE, "a run failed");
  }

  int stale_messages() const { return stale_messages_; }
  int restarts() const { return restarts_; }

 private:
  struct Machine {
    std::string name;
    std::optional<proto::Assignment> job;
    double acts_at = 0;
  };

  static void Require(bool holds, const char* otherwise) {
    if (!holds) throw std::runtime_error(otherwise);
  }

  int Draw(int count) { return static_cast<int>(random_() % count); }
  bool Fault(int percent) { return faulty_ && Draw(100) < percent; }

  void Reboot(Machine& machine) { machine = {std::to_string(++boots_)}; }

  void Restart() {
    ++restarts_;
    desk_.reset();
    const auto clock = [this] { return now_; };
    scheduler_.reset();
    scheduler_ = std::make_unique<Scheduler>(
        ledger_, store_, clock,
        SchedulerOptions{
            .lease_seconds = 6, .max_failures = 1000, .max_losses = 1000, .aside_seconds = 20});
    desk_ = std::make_unique<Desk>(*scheduler_, clock);
    std::map<std::string, uint64_t> stored;
    ledger_.Scan("result/", "", [&](const std::string& key, const std::string& value) {
      const auto record = ParseRecord<proto::ResultRecord>(value);
      stored[key] = record.token();
      Require(store_.Has(record.result().files().at("file")), "a result's blob is gone");
    });
    for (const auto& [key, token] : accepted_)
      Require(stored[key] == token, "an acknowledged result is lost");
  }

  // Either way.
  void Send(const std::function<void()>& arrive) {
    for (int copies = Fault(15) ? 0 : Fault(15) ? 2 : 1; copies > 0; --copies) {
      network_.emplace(now_ + (Fault(20) ? Draw(25) : 0), arrive);
    }
  }

  // `ask` runs at the desk. What it returns runs as the answer leaves.
  void Call(const std::function<std::function<void()>(Scheduler&)>& ask) {
    Send([=, this] {
      const auto answer = std::make_shared<std::function<void()>>();
      desk_->Post(
          {[=](Scheduler& scheduler, bool) { return (*answer = ask(scheduler)) != nullptr; },
           [=](const std::exception_ptr& error) {
             error ? std::rethrow_exception(error) : (*answer)();
           }});
    });
  }

  void Claim(Machine& machine) {
    Call([&, name = machine.name](Scheduler& scheduler) {
      return [&, name, job = scheduler.Claim({name})] {
        if (!job) return;
        const std::string& key = job->job().key();
        Require(keys_.try_emplace(job->token(), key).first->second == key,
                "a token was used twice");
        Require(!accepted_.contains(key), "a finished job was given out");
        newest_[key] = std::max(newest_[key], job->token());
        Send([&, name, job] {
          if (machine.name == name && !machine.job) machine.job = job;
        });
      };
    });
  }

  void Report(Machine& machine, const proto::Assignment& job) {
    const std::string key = job.job().key();
    const uint64_t token = job.token();
    const bool lasts = !job.job().transient();
    const bool ends = Draw(2) == 0;
    proto::Progress progress;
    proto::Outcome outcome;
    if (!ends) {
      *progress.mutable_saved_state() = store_.Put("state of " + key);
    } else if (Fault(10)) {
      outcome.set_failure("broken");
    } else {
      (*outcome.mutable_result()->mutable_files())["file"] = store_.Put(key);
    }
    Call([=, this, &machine](Scheduler& scheduler) {
      const bool held =
          ends ? scheduler.Finish(key, token, outcome) : scheduler.Heartbeat(key, token, progress);
      return [=, this, &machine] {
        stale_messages_ += token < newest_[key] ? 1 : 0;
        Require(!held || token == newest_[key], "a stale lease was honoured");
        if (held && outcome.has_result() && lasts) {
          Require(accepted_.try_emplace(key, token).first->second == token,
                  "a job has two results");
        }
        Send([=, &machine] {
          if ((ends || !held) && machine.job && machine.job->token() == token) machine.job.reset();
        });
      };
    });
  }

  void Step() {
    ++now_;
    for (Machine& machine : machines_) {
      if (Fault(2)) Reboot(machine);
      if (Fault(4)) machine.acts_at = now_ + Draw(15);
      if (now_ >= machine.acts_at) machine.job ? Report(machine, *machine.job) : Claim(machine);
    }
    if (Fault(5)) ledger_.next_fails_after_landing = Draw(2) == 0;
    Deliver();
    try {
      desk_->Turn();
    } catch (const LedgerError&) {
      Restart();
    }
    Deliver();
  }

  void Deliver() {
    while (!network_.empty() && network_.begin()->first <= now_)
      network_.extract(network_.begin()).mapped()();
  }

  std::mt19937 random_;
  double now_ = 0;
  bool faulty_ = true;
  FailingLedger ledger_;
  MemoryStore store_;
  std::unique_ptr<Scheduler> scheduler_;
  std::unique_ptr<Desk> desk_;
  std::array<Machine, 3> machines_;
  std::multimap<double, std::function<void()>> network_;
  int boots_ = 0;
  int restarts_ = 0;
  int stale_messages_ = 0;
  // What the coordinator has said: the key of each token, and by key, the newest token and the one
  // whose lasting result it accepted.
  std::map<uint64_t, std::string> keys_;
  std::map<std::string, uint64_t> newest_;
  std::map<std::string, uint64_t> accepted_;
};

TEST(Histories, EachJobHasOneResultAndNoneIsLost) {
  const std::optional<std::string> only = GetEnv("QUARRY_SEED");
  const int first = only ? std::stoi(*only) : 0;
  const int count = only ? 1 : 10'000;
  int stale = 0;
  int restarts = 0;
  for (int seed = first; seed < first + count; ++seed) {
    History history(seed);
    ASSERT_NO_THROW(history.Play()) << "replay it with QUARRY_SEED=" << seed;
    stale += history.stale_messages();
    restarts += history.restarts() - 2;
  }
  if (only) return;
  EXPECT_GT(stale, count);
  EXPECT_GT(restarts, count);
}

}  // namespace
}  // namespace quarry
