// The scheduler as runs share workers and a store, some of them faulty.

#include "proto/outcome.h"
#include "tests/unit/scheduling.h"

namespace quarry {
namespace {

using proto::RunStatus;
using testing::HasSubstr;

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

TEST_F(Scheduling, GivesASharedJobTheSourcesOfARunThatHasFetchedThem) {
  for (const std::string id : {"a", "b"}) {
    proto::Plan plan = FanPlan({{"fetch " + id, 1, ""}, {"shared", 1, ""}});
    plan.mutable_jobs(1)->add_after("fetch " + id);
    plan.mutable_jobs(1)->add_sources()->set_path(id);
    plan.mutable_jobs(2)->set_key(id);
    plan.mutable_outputs(0)->set_assemble_key(id);
    scheduler_->Start(id, plan);
  }
  ASSERT_EQ(Claim("slow").job().key(), "fetch a");
  ASSERT_TRUE(Succeed(Claim()));
  const proto::Assignment shared = Claim();
  ASSERT_EQ(shared.job().key(), "shared");
  EXPECT_EQ(shared.job().sources(0).path(), "b");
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

proto::Plan GpuPlan(int count) {
  proto::Plan plan = WidePlan("a", count);
  for (int job = 0; job < count; ++job) plan.mutable_jobs(job)->set_suits_gpu(true);
  return plan;
}

proto::Outcome Exhausted() {
  proto::Outcome outcome;
  outcome.set_out_of_memory(true);
  return outcome;
}

TEST_F(Scheduling, MovesAJobThatOutgrowsTheGpusToACpuWhateverTheirHostsHave) {
  const WorkerInfo first{.name = "first", .memory_bytes = 9000, .gpu = true};
  const WorkerInfo second{.name = "second", .memory_bytes = 9000, .gpu = true};
  for (const WorkerInfo& gpu : {first, second}) EXPECT_FALSE(Claim(gpu).has_job());
  scheduler_->Start("a", GpuPlan(1));
  for (const WorkerInfo& gpu : {first, first, second}) {
    EXPECT_FALSE(Claim("cpu", 1000).has_job());
    ASSERT_TRUE(Finish(Claim(gpu), Exhausted()));
  }
  Restart();
  for (const WorkerInfo& gpu : {first, second}) EXPECT_FALSE(Claim(gpu).has_job());
  EXPECT_THAT(scheduler_->Status("a").waiting(), testing::Contains(HasSubstr("without a GPU")));
  for (int attempt = 0; attempt < 5; ++attempt)
    ASSERT_TRUE(Finish(Claim("cpu", 1000), Exhausted()));
  EXPECT_THAT(scheduler_->Status("a").error(), HasSubstr("on the largest worker"));
}

TEST_F(Scheduling, AsksARunOnOneMachineForACpuButParksTheJobInAClusterOfGpus) {
  const WorkerInfo gpu{.name = "gpu", .gpu = true};
  scheduler_->Start("a", GpuPlan(1));
  for (int attempt = 0; attempt < 6; ++attempt) ASSERT_TRUE(Finish(Claim(gpu), Exhausted()));
  EXPECT_THAT(scheduler_->Status("a").error(), HasSubstr("a larger GPU or none"));

  Restart({.attached = true});
  scheduler_->Start("b", GpuPlan(1));
  while (!scheduler_->NeedsCpuWorker()) ASSERT_TRUE(Finish(Claim(gpu), Exhausted()));
  EXPECT_FALSE(Claim(gpu).has_job());
  EXPECT_EQ(Drain().size(), 2);
  EXPECT_EQ(State("b"), RunStatus::DONE);
  EXPECT_FALSE(scheduler_->NeedsCpuWorker());
}

TEST_F(Scheduling, ReportsThePeakOfDeviceMemoryAndMixedDevicesAcrossARestart) {
  scheduler_->Start("a", GpuPlan(4));
  for (const double bytes : {1e9, 3e9, 2e9}) {
    proto::Outcome outcome;
    (*outcome.mutable_result()->mutable_metrics())[kDeviceBytesMetric] = bytes;
    ASSERT_TRUE(Finish(Claim({.name = "gpu", .gpu = true}), outcome));
  }
  const auto peak = testing::ContainsRegex("device memory.* 3[.0]* GB, for a1");
  EXPECT_THAT(scheduler_->Status("a").notes(), testing::ElementsAre(peak));
  Restart();
  Drain();
  EXPECT_THAT(scheduler_->Status("a").notes(),
              testing::ElementsAre(peak, HasSubstr("on a CPU and some on a GPU")));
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
