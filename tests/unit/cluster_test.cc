// The real planner and scheduler, on a simulated cluster.

#include <gmock/gmock.h>

#include <format>

#include "bench/simulation.h"
#include "coordinator/coordinator.h"
#include "coordinator/plan/planner.h"
#include "model/config/config.h"
#include "model/layers.h"
#include "model/safetensors.h"
#include "proto/tasks.pb.h"
#include "recipe/recipe.h"
#include "stages/description.h"
#include "store/blob_store.h"

namespace quarry {
namespace {

class Planned : public testing::Test {
 protected:
  // The weights are a hole in their file.
  proto::Plan Plan(int blocks, const std::vector<std::string>& settings = {}) const {
    const std::string config = std::format(
        R"({{"model_type": "{}", "num_hidden_layers": {}, "hidden_size": 576, "vocab_size": 512,
             "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}})",
        family_, blocks);
    const fs::path model = folder_.path() / std::to_string(blocks);
    fs::create_directories(model);
    WriteFile(model / "config.json", config);
    std::map<std::string, TensorType> tensors;
    uint64_t end = 0;
    for (const auto& [name, shape] : ModelTensors(ParseConfig(config).architecture)) {
      tensors[name] = {"BF16", shape};
    }
    const SafetensorsWriter writer(model / "model.safetensors", tensors);
    for (const auto& [name, tensor] : writer.index()) {
      end = std::max(end, tensor.offset + tensor.type.bytes());
    }
    fs::resize_file(model / "model.safetensors", end);
    WriteFile(model / "text", std::string(100'000, 'a'));
    WriteFile(model / "recipe", "{model: ., eval: false, calibration: {data: text, tokens: 512}}");
    return MakePlan(LoadRecipe(model / "recipe", settings), {});
  }

  static Simulated Run(const proto::Plan& plan, int workers) {
    return Simulate(plan, {workers, [](const proto::Job& job) { return job.cost() / 8e10; }, 1e9});
  }

  std::string family_ = "llama";
  TempFolder folder_;
};

TEST_F(Planned, BlocksAndSamplesSpreadOverSixteenWorkers) {
  const proto::Plan plan = Plan(64);
  EXPECT_GT(Run(plan, 1).seconds / Run(plan, 16).seconds, 10);
}

uint64_t EstimatedActivations(const proto::Plan& plan) {
  std::vector<const proto::Job*> jobs;
  for (const proto::Job& job : plan.jobs()) {
    if (job.transient()) jobs.push_back(&job);
  }
  return EstimateDisk(plan, jobs);
}

TEST_F(Planned, ActivationsStayWithinTheEstimateAtAnyDepth) {
  const char* several =
      "outputs=[{format: auto_round, name: a, quantize: {method: gptq, chain: 2}},"
      "{format: auto_round, name: b, quantize: {method: gptq, chain: 2, scheme: W3A16}},"
      "{format: auto_round, name: c, quantize: {method: gptq, chain: 2, scheme: W2A16}}]";
  for (const char* setting : {"quantize={chain: 1}", "quantize={chain: 2}", "quantize={chain: 5}",
                              "quantize={chain: all}", "quantize={method: autoround}", several}) {
    const std::vector<std::string> settings = {setting, "calibration.samples=40"};
    const proto::Plan plan = Plan(24, settings);
    const uint64_t bytes = Run(plan, 1).transient_bytes;
    EXPECT_LE(bytes, EstimatedActivations(plan)) << setting;
    EXPECT_EQ(bytes, Run(Plan(48, settings), 1).transient_bytes) << setting;
  }
}

TEST_F(Planned, ActivationsOfAMixtureDoNotGrowWithDepth) {
  family_ = "mixtral";
  for (const char* setting : {"quantize={chain: 2}", "quantize={method: autoround}"}) {
    const std::vector<std::string> settings = {setting, "calibration.samples=40"};
    const proto::Plan plan = Plan(8, settings);
    const uint64_t bytes = Run(plan, 1).transient_bytes;
    EXPECT_LE(bytes, EstimatedActivations(plan)) << setting;
    EXPECT_EQ(bytes, Run(Plan(24, settings), 1).transient_bytes) << setting;
  }
}

TEST_F(Planned, GptqNeedsNoPassThroughTheSource) {
  const proto::Plan plan = Plan(3, {"quantize.method=gptq"});
  for (const proto::Job& job : plan.jobs()) {
    EXPECT_THAT(job.label(), testing::Not(testing::ContainsRegex("block . of the source")));
  }
}

TEST_F(Planned, APlanOfAnotherVersionIsNoticed) {
  const proto::Plan plan = Plan(2);
  EXPECT_TRUE(IsCurrent(plan));
  for (int i = 0; i < plan.jobs_size(); ++i) {
    proto::Plan other = plan;
    proto::Job& job = *other.mutable_jobs(i);
    if (proto::TuneTask task; job.stage() == kTuneStage.name) {
      ASSERT_TRUE(task.ParseFromString(job.settings()));
      task.set_method_version(task.method_version() - 1);
      job.set_settings(task.SerializeAsString());
    } else {
      job.set_stage_version(job.stage_version() + 1);
    }
    EXPECT_FALSE(IsCurrent(other)) << job.label();
  }
}

TEST_F(Planned, ACoordinatorPlansAnOutdatedRunAnew) {
  setenv("QUARRY_HOME", (folder_.path() / "home").c_str(), /*replace=*/1);
  const Home home;
  const auto lock = home.TryLock();
  const BlobStore store(home.store());
  const auto with_scheduler = [&](const std::function<void(Scheduler&)>& use) {
    const auto ledger = OpenRocksLedger(home.ledger());
    Scheduler scheduler(*ledger, store, [] { return 0; }, {});
    use(scheduler);
    scheduler.Commit();
  };
  proto::Plan old = Plan(2);
  old.mutable_jobs(0)->set_stage_version(0);
  with_scheduler([&](Scheduler& scheduler) { scheduler.Start("a", old); });
  {
    const Coordinator coordinator(home, {.listen = "127.0.0.1:0"});
  }
  with_scheduler([](Scheduler& scheduler) {
    ASSERT_NE(scheduler.FindPlan("a"), nullptr);
    EXPECT_TRUE(IsCurrent(*scheduler.FindPlan("a")));
  });
}

}  // namespace
}  // namespace quarry
