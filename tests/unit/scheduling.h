#pragma once

#include <gmock/gmock.h>

#include <format>

#include "base/digest.h"
#include "base/error.h"
#include "bench/memory_ledger.h"
#include "coordinator/scheduler.h"
#include "store/blob_store.h"
#include "tests/unit/plans.h"

namespace quarry {

// A real scheduler on a ledger in memory, with a clock that the test sets.
class Scheduling : public testing::Test {
 protected:
  Scheduling() { Restart(); }

  void Restart(const SchedulerOptions& options = {}) {
    if (scheduler_) scheduler_->Commit();
    scheduler_ = std::make_unique<Scheduler>(ledger_, store_, [this] { return now_; }, options);
  }

  proto::Blob Write(const std::string& content) const {
    proto::Blob blob;
    blob.set_digest(Hasher().Update(content).Finish());
    blob.set_size(content.size());
    WriteFile(store_.Path(blob), content);
    return blob;
  }

  proto::Assignment Claim(const std::string& worker = "w", uint64_t memory_bytes = 0) {
    return Claim(WorkerInfo{worker, memory_bytes});
  }
  proto::Assignment Claim(const WorkerInfo& info) {
    return scheduler_->Claim(info).value_or(proto::Assignment());
  }

  bool Succeed(const proto::Assignment& assignment) {
    proto::Outcome outcome;
    (*outcome.mutable_result()->mutable_files())["file"] = Write(assignment.job().key());
    return Finish(assignment, outcome);
  }

  bool Finish(const proto::Assignment& assignment, const proto::Outcome& outcome) {
    const bool accepted = scheduler_->Finish(assignment.job().key(), assignment.token(), outcome);
    scheduler_->Commit();
    return accepted;
  }

  void Fail(const proto::Assignment& assignment) {
    proto::Outcome failed;
    failed.set_failure("broken");
    ASSERT_TRUE(Finish(assignment, failed));
  }

  std::vector<std::string> Drain() {
    std::vector<std::string> keys;
    for (proto::Assignment next = Claim(); next.has_job() && Succeed(next); next = Claim()) {
      keys.push_back(next.job().key());
    }
    return keys;
  }

  void Wait(double seconds) {
    now_ += seconds;
    scheduler_->Tick();
  }

  proto::RunStatus::State State(const std::string& id = "a") const {
    return scheduler_->Status(id).state();
  }
  int64_t Blobs() const {
    scheduler_->Commit();
    return std::distance(fs::directory_iterator(store_.root() / "blobs"), fs::directory_iterator());
  }

  TempFolder folder_;
  BlobStore store_{folder_.path()};
  MemoryLedger ledger_;
  double now_ = 0;
  std::unique_ptr<Scheduler> scheduler_;
};

// Jobs that all feed "out", as {key, cost, input}.
inline proto::Plan FanPlan(const std::vector<std::tuple<std::string, double, std::string>>& jobs) {
  proto::Plan plan;
  proto::Job out;
  for (const auto& [key, cost, input] : jobs) {
    proto::Job& job = *plan.add_jobs();
    job.set_key(key);
    job.set_cost(cost);
    job.set_result_bytes(1);
    if (!input.empty()) (*job.mutable_inputs())["in"] = input;
    (*out.mutable_inputs())[key] = key;
  }
  out.set_key("out");
  *plan.add_jobs() = out;
  plan.add_outputs()->set_assemble_key("out");
  return plan;
}

}  // namespace quarry
