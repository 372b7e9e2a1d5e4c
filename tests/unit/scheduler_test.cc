// The jobs of one run: their order, leases, retries and results.

#include "tests/unit/scheduling.h"

namespace quarry {
namespace {

using proto::RunStatus;
using testing::HasSubstr;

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

TEST_F(Scheduling, KeepsALeaseThroughACommandThatFindsNoCoordinator) {
  scheduler_->Start("a", ChainPlan(1));
  const proto::Assignment first = Claim();
  Restart({.attached = true});
  Wait(1000);
  Restart();
  EXPECT_TRUE(Succeed(first));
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

TEST_F(Scheduling, DoesOnlyWhatAPlanAwaitsAndGoesOnWithTheNext) {
  proto::Plan guess = FanPlan({{"measure", 1, ""}, {"guess", 1, ""}});
  guess.add_awaited_keys("measure");
  guess.add_notes("of the guess");
  scheduler_->Start("a", guess);
  EXPECT_THAT(scheduler_->RunsToExtend(), testing::IsEmpty());
  EXPECT_THAT(Drain(), testing::ElementsAre("measure"));
  Restart();
  EXPECT_EQ(State(), proto::RunStatus::RUNNING);
  EXPECT_EQ(scheduler_->Status("a").remaining_jobs(), 2);
  ASSERT_THAT(scheduler_->RunsToExtend(), testing::ElementsAre("a"));

  scheduler_->Extend("a", FanPlan({{"first", 2, ""}, {"second", 1, ""}}));
  Restart();
  EXPECT_THAT(Drain(), testing::ElementsAre("first", "second", "out"));
  const proto::RunStatus status = scheduler_->Status("a");
  EXPECT_EQ(status.state(), proto::RunStatus::DONE);
  EXPECT_EQ(status.total_jobs(), 4);
  EXPECT_EQ(status.executed_jobs(), 4);
  EXPECT_THAT(status.notes(), testing::IsEmpty());

  // A guess is no output, even if its jobs have results.
  scheduler_->Start("b", guess);
  scheduler_->Fail("b", "no plan follows", /*invalid_input=*/false);
  EXPECT_EQ(State("b"), proto::RunStatus::FAILED);
  EXPECT_THAT(scheduler_->Status("b").outputs(), testing::IsEmpty());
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

}  // namespace
}  // namespace quarry
