#include <gtest/gtest.h>

#include "base/digest.h"
#include "coordinator/plan/job_graph.h"
#include "proto/calibrate.pb.h"
#include "proto/tasks.pb.h"

namespace quarry {
namespace {

constexpr StageDescription kStage{"tune", 7};

// Stored results are found by these keys, so a change of encoding would disown them all.
TEST(JobKey, HasAFixedEncoding) {
  proto::PackTask task;
  task.set_format("f");
  (*task.mutable_layers())["b"].set_symmetric(true);
  (*task.mutable_layers())["a"].set_bits(4);
  const std::string settings = "1=1:f3=14:1=1:a2=5:1=1:43=14:1=1:b2=5:3=1:1";
  EXPECT_EQ(JobKey(kStage, task, {{"in", "key"}}),
            Hasher().Update("4:tune1:743:" + settings + "2:in3:key").Finish());
}

TEST(JobKey, CoversWhatAFileHoldsButNotWhereItLies) {
  proto::CalibrateTask task;
  task.mutable_data()->set_digest("one");
  const std::string key = JobKey(kStage, task, {});
  task.mutable_data()->set_path("/elsewhere");
  task.mutable_data()->set_stamp("later");
  EXPECT_EQ(JobKey(kStage, task, {}), key);
  task.mutable_data()->set_digest("two");
  EXPECT_NE(JobKey(kStage, task, {}), key);
}

}  // namespace
}  // namespace quarry
