#include "coordinator/scheduler.h"

#include <gmock/gmock.h>

#include <format>

#include "base/digest.h"
#include "base/error.h"
#include "bench/memory_ledger.h"
#include "store/blob_store.h"
#include "tests/unit/plans.h"

namespace quarry {
namespace {

using proto::RunStatus;
using testing::HasSubstr;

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

  RunStatus::State State(const std::string& id = "a") const {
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

TEST_F(Scheduling, LeavesAJobToAWorkerThatHasItsMemory) {
  EXPECT_FALSE(Claim("large", 4000).has_job());
  proto::Plan plan = ChainPlan(1);
  plan.mutable_jobs(0)->set_memory_bytes(9000);
  plan.mutable_jobs(1)->set_memory_bytes(1000);
  scheduler_->Start("a", plan);
  EXPECT_FALSE(Claim("small", 1000).has_job());
  ASSERT_TRUE(Succeed(Claim("large", 4000)));
  EXPECT_EQ(Claim("small", 1000).job().key(), "tune0");
}

TEST_F(Scheduling, AnswersLackOfMemoryWithSmallerSlicesThenALargerWorkerThenTheFigure) {
  proto::Outcome exhausted;
  exhausted.set_out_of_memory(true);
  proto::Plan plan = ChainPlan(1);
  plan.mutable_jobs(1)->set_memory_bytes(7'000'000);
  EXPECT_FALSE(Claim("large", 4'000'000).has_job());
  scheduler_->Start("a", plan);
  for (const bool frugal : {false, true}) {
    const proto::Assignment attempt = Claim("small", 1'000'000);
    EXPECT_EQ(attempt.frugal(), frugal);
    ASSERT_TRUE(Finish(attempt, exhausted));
  }
  EXPECT_FALSE(Claim("small", 1'000'000).has_job());
  const proto::Assignment held = Claim("large", 4'000'000);
  Restart();
  ASSERT_TRUE(Succeed(held));
  EXPECT_FALSE(Claim("small", 1'000'000).has_job()) << "the busy worker's size was forgotten";

  for (int attempt = 0; attempt < 2; ++attempt)
    ASSERT_TRUE(Finish(Claim("large", 4'000'000), exhausted));
  const RunStatus status = scheduler_->Status("a");
  EXPECT_EQ(status.state(), RunStatus::FAILED);
  EXPECT_THAT(status.error(),
              testing::ContainsRegex("tune0 ran out of memory.*has 4.*needs about 7"));
  EXPECT_THAT(status.notes(), testing::ElementsAre(HasSubstr("cache0 ran out of memory")));
}

TEST_F(Scheduling, GoesOnRetryingAJobThatShouldFitAndReportsItThoughItsResultIsFreed) {
  proto::Outcome exhausted;
  exhausted.set_out_of_memory(true);
  scheduler_->Start("a", ChainPlan(1));
  for (int attempt = 0; attempt < 4; ++attempt) ASSERT_TRUE(Finish(Claim("w", 1000), exhausted));
  Drain();
  EXPECT_EQ(State(), RunStatus::DONE);
  EXPECT_THAT(scheduler_->Status("a").notes(), testing::ElementsAre(HasSubstr("cache0 ran out")));
}

TEST_F(Scheduling, FreesTransientResultsAndRebuildsOnlyWhatAChangeNeeds) {
  scheduler_->Start("a", ChainPlan(4));
  EXPECT_EQ(Drain().size(), 9);
  EXPECT_EQ(Blobs(), 5);
  scheduler_->Start("b", ChainPlan(4));
  EXPECT_EQ(State("b"), RunStatus::DONE);
  scheduler_->Start("c", ChainPlan(4, "x"));
  EXPECT_THAT(Drain(), testing::ElementsAre("cache0", "cache1", "tune1x", "outx"));
}

TEST_F(Scheduling, RefusesAnExpiredLeaseEvenAfterARestart) {
  scheduler_->Start("a", ChainPlan(1));
  const proto::Assignment stale = Claim("slow");
  Wait(16);
  Restart();
  const proto::Assignment fresh = Claim("quick");
  EXPECT_EQ(fresh.job().key(), stale.job().key());
  EXPECT_FALSE(scheduler_->Heartbeat(stale.job().key(), stale.token(), {}));
  EXPECT_FALSE(Succeed(stale));
  EXPECT_TRUE(Succeed(fresh));
  EXPECT_FALSE(Succeed(stale));
}

TEST_F(Scheduling, AnswersRepeatedMessagesAlike) {
  scheduler_->Start("a", ChainPlan(1));
  const proto::Assignment assignment = Claim();
  EXPECT_EQ(Claim().token(), assignment.token());
  EXPECT_TRUE(Succeed(assignment));
  Restart();
  EXPECT_TRUE(Succeed(assignment));
  EXPECT_EQ(scheduler_->Status("a").executed_jobs(), 1);
}

TEST_F(Scheduling, GivesRecordedLeasesAFullTermAfterARestart) {
  scheduler_->Start("a", ChainPlan(1));
  const proto::Assignment assignment = Claim();
  now_ += 1000;
  Restart();
  Wait(14);
  EXPECT_FALSE(Claim("other").has_job());
  EXPECT_TRUE(Succeed(assignment));
}

TEST_F(Scheduling, HandsTheLastSavedStateToTheNextAttempt) {
  scheduler_->Start("a", ChainPlan(1));
  const proto::Assignment first = Claim();
  proto::Progress progress;
  for (const char* state : {"early", "late"}) {
    *progress.mutable_saved_state() = Write(state);
    ASSERT_TRUE(scheduler_->Heartbeat(first.job().key(), first.token(), progress));
  }
  EXPECT_EQ(Blobs(), 1);
  Restart({.attached = true});
  scheduler_->Start("b", ChainPlan(1));
  const proto::Assignment second = Claim("next");
  EXPECT_EQ(ReadFile(store_.Path(second.saved_state())), "late");
  ASSERT_TRUE(Succeed(second));
  EXPECT_FALSE(store_.Has(second.saved_state()));
}

TEST_F(Scheduling, KeepsTheSavedStateThroughFailures) {
  scheduler_->Start("a", ChainPlan(1));
  const proto::Assignment first = Claim();
  proto::Progress progress;
  *progress.mutable_saved_state() = Write("state");
  ASSERT_TRUE(scheduler_->Heartbeat(first.job().key(), first.token(), progress));
  proto::Outcome failed;
  failed.set_failure("the disk is full");
  for (const bool offered : {true, true, false}) {
    EXPECT_EQ(Claim().has_saved_state(), offered);
    Finish(Claim(), failed);
  }
  ASSERT_EQ(State(), RunStatus::FAILED);
  scheduler_->Start("a", ChainPlan(1));
  EXPECT_EQ(ReadFile(store_.Path(Claim().saved_state())), "state");
}

TEST_F(Scheduling, BoundsRetriesAcrossRestartsAndResumes) {
  scheduler_->Start("a", ChainPlan(2));
  ASSERT_TRUE(Succeed(Claim()));
  proto::Outcome released;
  released.set_released(true);
  proto::Outcome failed;
  failed.set_failure("broken");
  for (int i = 0; i < 3; ++i) {
    ASSERT_EQ(State(), RunStatus::RUNNING);
    Finish(Claim(), released);
    Finish(Claim(), failed);
    Restart();
  }
  ASSERT_EQ(scheduler_->Status("a").parked_size(), 1);
  EXPECT_THAT(Drain(), testing::ElementsAre("cache1", "tune1"));
  const RunStatus status = scheduler_->Status("a");
  EXPECT_THAT(status.error(), HasSubstr("tune0 failed 3 times: broken"));
  EXPECT_THAT(status.parked(0).history(),
              testing::ElementsAre("on w: broken", "on w: broken", "on w: broken"));

  scheduler_->Start("a", ChainPlan(2));
  Finish(Claim(), failed);
  EXPECT_THAT(Drain(), testing::ElementsAre("tune0", "out"));
}

TEST_F(Scheduling, GivesUpOnAJobThatKeepsKillingWorkers) {
  scheduler_->Start("a", ChainPlan(1));
  int attempts = 0;
  for (; Claim().has_job(); ++attempts) scheduler_->LoseWorker("w");
  EXPECT_EQ(attempts, 5);
  EXPECT_EQ(State(), RunStatus::FAILED);
}

TEST_F(Scheduling, KeepsAJobThatAnotherRunStillNeeds) {
  scheduler_->Start("a", ChainPlan(2));
  scheduler_->Start("b", ChainPlan(2, "x"));
  const proto::Assignment shared = Claim();
  scheduler_->Cancel("a");
  EXPECT_TRUE(Succeed(shared));
  const proto::Assignment dropped = Claim();
  scheduler_->Cancel("b");
  EXPECT_FALSE(scheduler_->Heartbeat(dropped.job().key(), dropped.token(), {}));
}

TEST_F(Scheduling, RecomputesAResultWhoseBlobIsGone) {
  scheduler_->Start("a", ChainPlan(1));
  Drain();
  store_.Remove(Write("out"));
  scheduler_->Start("b", ChainPlan(1));
  EXPECT_THAT(Drain(), testing::ElementsAre("out"));
}

TEST_F(Scheduling, LimitsHowFarCachingRunsAhead) {
  proto::Plan plan = ChainPlan(40);
  for (int i = 1; i < 40; ++i)
    plan.mutable_jobs(2 * i + 1)->add_after(std::format("tune{}", i - 1));
  scheduler_->Start("a", plan);
  ASSERT_TRUE(Succeed(Claim()));
  const proto::Assignment tuning = Claim("busy");
  // Four for the first worker, and three for the second. The tuning holds one.
  EXPECT_EQ(Drain().size(), 6);
  ASSERT_TRUE(Succeed(tuning));
  Drain();
  EXPECT_EQ(State(), RunStatus::DONE);
}

TEST_F(Scheduling, RunsNoFurtherAheadThanTheDiskHolds) {
  proto::Plan plan = ChainPlan(40);
  plan.set_boundary_bytes(store_.FreeBytes() / 11);
  for (int i = 0; i < 80; i += 2) {
    plan.mutable_jobs(i)->set_result_bytes(plan.boundary_bytes());
    if (i > 0) plan.mutable_jobs(i + 1)->add_after("tune0");
  }
  scheduler_->Start("a", plan);
  ASSERT_TRUE(Succeed(Claim()));
  ASSERT_EQ(Claim("busy").job().key(), "tune0");
  for (const char* idle : {"x", "y", "z"}) scheduler_->Claim({idle});
  for (const char* idle : {"x", "y", "z"}) {
    while (const auto assignment = scheduler_->Claim({idle})) ASSERT_TRUE(Succeed(*assignment));
  }
  // Of the five to spare, two are used.
  EXPECT_EQ(Blobs(), 6);
}

TEST_F(Scheduling, FreesWhatOnlyAReplacedPlanCouldUse) {
  scheduler_->Start("a", ChainPlan(2));
  ASSERT_TRUE(Succeed(Claim()));
  proto::Progress progress;
  *progress.mutable_saved_state() = Write("state");
  const proto::Assignment tuning = Claim();
  ASSERT_TRUE(scheduler_->Heartbeat(tuning.job().key(), tuning.token(), progress));
  proto::Plan other;
  other.add_jobs()->set_key("new");
  other.add_outputs()->set_assemble_key("new");
  scheduler_->Replace("a", other);
  EXPECT_EQ(Blobs(), 0);
  EXPECT_THAT(Drain(), testing::ElementsAre("new"));
}

// Jobs that all feed "out", as {key, cost, input}.
proto::Plan FanPlan(const std::vector<std::tuple<std::string, double, std::string>>& jobs) {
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

TEST_F(Scheduling, StartsTheLongestPathFirst) {
  scheduler_->Start(
      "a", FanPlan({{"short", 1, ""}, {"long", 5, ""}, {"head", 1, ""}, {"tail", 9, "head"}}));
  EXPECT_THAT(Drain(), testing::ElementsAre("head", "tail", "long", "short", "out"));
}

TEST_F(Scheduling, PrefersTheWorkerThatHoldsTheInputsUnlessAJobIsUrgent) {
  for (const auto& [cost, expected] : {std::pair(1, "b2"), {10, "a2"}}) {
    scheduler_.reset();
    ledger_ = {};
    Restart();
    scheduler_->Start("a",
                      FanPlan({{"a1", 1, ""}, {"b1", 1, ""}, {"a2", cost, "a1"}, {"b2", 1, "b1"}}));
    const proto::Assignment first = Claim("a");
    ASSERT_TRUE(Succeed(Claim("b")) && Succeed(first));
    EXPECT_EQ(Claim("b").job().key(), expected);
  }
}

TEST_F(Scheduling, TakesByProductsAndRebuildsThemOnceFreed) {
  proto::Plan plan = ChainPlan(2);
  (*plan.mutable_jobs(2)->mutable_inputs())["quantized"] = "tune0";
  plan.mutable_jobs(1)->add_by_products("cache1");
  scheduler_->Start("a", plan);
  ASSERT_TRUE(Succeed(Claim()));
  proto::Outcome outcome;
  for (const char* key : {"cache1", "unwanted"}) {
    (*(*outcome.mutable_result()->mutable_by_products())[key].mutable_files())["file"] = Write(key);
  }
  ASSERT_TRUE(Finish(Claim(), outcome));
  Restart();
  EXPECT_THAT(Drain(), testing::ElementsAre("tune1", "out"));
  EXPECT_EQ(scheduler_->Status("a").executed_jobs(), 5);
  EXPECT_EQ(Blobs(), 2);

  store_.Remove(Write("tune1"));
  store_.Remove(Write("out"));
  scheduler_->Start("b", plan);
  EXPECT_THAT(Drain(), testing::ElementsAre("cache0", "cache1", "tune1", "out"));
}

TEST_F(Scheduling, RefusesARunThatTheDiskCannotHold) {
  proto::Plan plan = ChainPlan(1);
  plan.mutable_jobs(1)->set_result_bytes(uint64_t{1} << 60);
  EXPECT_THROW(scheduler_->Start("a", plan), InputError);
  EXPECT_FALSE(Claim().has_job());
}

// Jobs named PREFIX0, PREFIX1 and so on, of which none needs another.
proto::Plan WidePlan(const std::string& prefix, int count) {
  std::vector<std::tuple<std::string, double, std::string>> jobs;
  jobs.reserve(count);
  for (int i = 0; i < count; ++i) jobs.emplace_back(prefix + std::to_string(i), 1, "");
  proto::Plan plan = FanPlan(jobs);
  for (proto::Job& job : *plan.mutable_jobs()) job.set_label(job.key());
  plan.mutable_jobs(count)->set_key(prefix);
  plan.mutable_outputs(0)->set_assemble_key(prefix);
  return plan;
}

proto::Urgency Urgent(int priority, int share) {
  proto::Urgency urgency;
  urgency.set_priority(priority);
  urgency.set_share(share);
  return urgency;
}

TEST_F(Scheduling, ServesPrioritiesInOrderAndEqualOnesByTheirShares) {
  scheduler_->Start("a", WidePlan("a", 20));
  scheduler_->Start("b", WidePlan("b", 20), Urgent(0, 3));
  scheduler_->Start("c", WidePlan("c", 2), Urgent(1, 1));
  scheduler_->Start("d", WidePlan("d", 2), Urgent(-1, 9));
  Restart();
  std::string runs;
  for (int i = 0; i < 14; ++i) runs += Claim(std::to_string(i)).job().key().front();
  EXPECT_EQ(runs.substr(0, 2), "cc");
  EXPECT_EQ(std::ranges::count(runs, 'a'), 3);
  EXPECT_EQ(std::ranges::count(runs, 'b'), 9);
}

TEST_F(Scheduling, LeavesMatrixProductsToAGpuWhileThereIsOne) {
  const WorkerInfo gpu{.name = "gpu", .gpu = true};
  EXPECT_FALSE(Claim(gpu).has_job());
  proto::Plan plan = WidePlan("a", 3);
  for (const int job : {0, 1}) plan.mutable_jobs(job)->set_suits_gpu(true);
  scheduler_->Start("a", plan);
  EXPECT_THAT(Drain(), testing::ElementsAre("a2"));
  EXPECT_EQ(Claim(gpu).job().key(), "a0");
  EXPECT_THAT(scheduler_->Status("a").waiting(),
              testing::Contains(HasSubstr("a1 waits for a busy worker with a GPU")));
  Wait(16);
  EXPECT_EQ(Drain().size(), 3);
}

TEST_F(Scheduling, GivesAJobOnlyToAWorkerOfItsVersionAndSaysSo) {
  proto::Plan plan = WidePlan("a", 2);
  plan.mutable_jobs(0)->add_abilities("tune/10");
  plan.mutable_jobs(1)->add_abilities("tune/1");
  scheduler_->Start("a", plan);
  EXPECT_THAT(scheduler_->Status("a").waiting(), testing::Contains(HasSubstr("none is connected")));
  const WorkerInfo old{.name = "old", .memory_bytes = 9000, .abilities = " tune/1 "};
  const proto::Assignment first = Claim(old);
  EXPECT_EQ(first.job().key(), "a1");
  ASSERT_TRUE(Succeed(first));
  EXPECT_FALSE(Claim(old).has_job());
  EXPECT_THAT(scheduler_->Status("a").waiting(),
              testing::Contains("a0 waits for a worker of a version that has tune/10"));
  EXPECT_EQ(Claim({.name = "new", .abilities = " tune/10 "}).job().key(), "a0");
}

TEST_F(Scheduling, TakesAJobFromAWorkerThatBeatsButGetsNowhere) {
  Restart({.stall_seconds = 25});
  scheduler_->Start("a", ChainPlan(1));
  const proto::Assignment hung = Claim();
  proto::Progress moving;
  moving.set_fraction(0.5);
  const auto beats = [&](const proto::Progress& progress) {
    Wait(10);
    return scheduler_->Heartbeat(hung.job().key(), hung.token(), progress);
  };
  for (int i = 0; i < 5; ++i) EXPECT_TRUE(beats(moving));
  EXPECT_TRUE(beats({}) && beats({}));
  EXPECT_FALSE(beats({}));
  EXPECT_THAT(scheduler_->Log("a", 0).back(), HasSubstr("no progress for 25 s"));
}

TEST_F(Scheduling, SetsAsideAWorkerThatFailsWhatOthersDo) {
  EXPECT_FALSE(Claim("good").has_job());
  scheduler_->Start("a", WidePlan("a", 9));
  std::set<std::string> failed;
  for (int i = 0; i < 3; ++i) {
    failed.insert(Claim("bad").job().key());
    Fail(Claim("bad"));
  }
  EXPECT_EQ(failed.size(), 3) << "it took a job again that it had failed";
  for (int i = 0; i < 3; ++i) ASSERT_TRUE(Succeed(Claim("good")));
  for (int i = 0; i < 59; ++i) {
    Wait(10);
    EXPECT_FALSE(Claim("bad").has_job());
  }
  Wait(10);
  EXPECT_TRUE(Claim("bad").has_job());
}

TEST_F(Scheduling, ParksNothingForAHostOfBadWorkers) {
  scheduler_->Start("a", WidePlan("a", 2));
  const proto::Assignment busy = Claim("good");
  for (const char* bad : {"x", "y", "z"}) Fail(Claim(bad));
  EXPECT_FALSE(Claim("x").has_job());
  ASSERT_TRUE(Succeed(busy) && Succeed(Claim("good")) && Succeed(Claim("good")));
  EXPECT_EQ(State(), RunStatus::DONE);
}

TEST_F(Scheduling, EvictsNothingOfARunThatWaitsForItsCoordinatorOrIsLoadedLater) {
  for (const char* run : {"a", "b"}) scheduler_->Start(run, WidePlan(run, 2), Urgent(run[0], 1));
  ASSERT_TRUE(Succeed(Claim()));
  Restart({.store_limit = 3});
  Restart({.attached = true});
  EXPECT_EQ(scheduler_->Evict(0), 0);
  EXPECT_EQ(Blobs(), 1);
}

TEST_F(Scheduling, TakesNoByProductThatAJobDoesNotHave) {
  scheduler_->Start("a", WidePlan("a", 2));
  proto::Outcome outcome;
  (*outcome.mutable_result()->mutable_by_products())["a1"] = {};
  ASSERT_TRUE(Finish(Claim(), outcome));
  EXPECT_THAT(Drain(), testing::ElementsAre("a1", "a"));
}

TEST_F(Scheduling, BlamesNoWorkerForJobsThatFailEverywhere) {
  scheduler_->Start("a", WidePlan("a", 5));
  for (int i = 0; i < 15; ++i) Fail(Claim());
  EXPECT_THAT(scheduler_->Status("a").error(), HasSubstr("4 more are parked"));
  scheduler_->Start("b", WidePlan("b", 1));
  EXPECT_EQ(Drain().size(), 2);
}

TEST_F(Scheduling, ChargesNothingForAFullDisk) {
  scheduler_->Start("a", ChainPlan(1));
  proto::Outcome full;
  full.set_no_room("cannot write");
  for (int i = 0; i < 20; ++i) ASSERT_TRUE(Finish(Claim(), full));
  EXPECT_THAT(scheduler_->Status("a").waiting(), testing::Contains(HasSubstr("has no room")));
  EXPECT_EQ(Drain().size(), 3);
}

TEST_F(Scheduling, RedoesWhatHeldADamagedBlobAndStopsItsReaders) {
  scheduler_->Start("a", ChainPlan(1));
  ASSERT_TRUE(Succeed(Claim()));
  const proto::Assignment reader = Claim();
  scheduler_->DropBlob(Write("cache0"));
  EXPECT_FALSE(Succeed(reader));
  EXPECT_THAT(Drain(), testing::ElementsAre("cache0", "tune0", "out"));
}

TEST_F(Scheduling, KeepsItsLimitByDroppingWhatWasUsedLongestAgo) {
  // Each run stores 3 bytes.
  Restart({.store_limit = 8});
  for (const char* run : {"a", "b", "a", "c"}) {
    scheduler_->Start(run, WidePlan(run, 1));
    Drain();
  }
  Wait(1);
  EXPECT_LE(scheduler_->Count().store_bytes, 8);
  scheduler_->Commit();
  EXPECT_FALSE(fs::exists(store_.root() / "blobs" / Hasher().Update("b0").Finish()));
  scheduler_->Start("a", WidePlan("a", 1));
  EXPECT_EQ(State(), RunStatus::DONE);
}

TEST_F(Scheduling, CollectsNothingThatARunningRunHas) {
  scheduler_->Start("a", WidePlan("a", 1));
  Drain();
  scheduler_->Start("b", WidePlan("b", 2));
  ASSERT_TRUE(Succeed(Claim()));
  Write("stray");
  EXPECT_EQ(scheduler_->Discard(store_.ListOlder(0)), 5);
  EXPECT_EQ(scheduler_->Evict(0), 3);
  EXPECT_EQ(Blobs(), 1);
  EXPECT_THAT(Drain(), testing::ElementsAre("b1", "b"));
}

}  // namespace
}  // namespace quarry
