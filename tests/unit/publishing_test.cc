#include <gtest/gtest.h>
#include <unistd.h>

#include <random>

#include "base/error.h"
#include "coordinator/gate.h"
#include "coordinator/publish/card.h"
#include "coordinator/publish/redact.h"
#include "coordinator/watch/schedule.h"
#include "hub/front_matter.h"

namespace quarry {
namespace {

using namespace std::chrono;  // NOLINT(google-build-using-namespace)

int64_t Utc(year_month_day date, int hour = 0, int minute = 0) {
  return sys_seconds(sys_days(date) + hours(hour) + minutes(minute)).time_since_epoch().count();
}

TEST(Schedule, FollowsCron) {
  const int64_t monday = Utc(2027y / 1 / 4, 12);
  const auto next = [&](const char* cron) { return Schedule(cron, "utc").Next(monday); };
  EXPECT_EQ(next("0 2 * * *"), Utc(2027y / 1 / 5, 2));
  EXPECT_EQ(next("0 12 * * *"), Utc(2027y / 1 / 5, 12));
  EXPECT_EQ(next(" */20  * * * * "), Utc(2027y / 1 / 4, 12, 20));
  EXPECT_EQ(next("5,10 9-17/4 * * *"), Utc(2027y / 1 / 4, 13, 5));
  EXPECT_EQ(next("0 0 * * 7"), Utc(2027y / 1 / 10));
  EXPECT_EQ(next("0 0 * * SAT-sun"), Utc(2027y / 1 / 9));
  EXPECT_EQ(next("0 0 29 feb *"), Utc(2028y / 2 / 29));
  EXPECT_EQ(next("@monthly"), Utc(2027y / 2 / 1));
  // Either of the two days will do, unless one begins with a star.
  EXPECT_EQ(next("0 0 20 * wed"), Utc(2027y / 1 / 6));
  EXPECT_EQ(next("0 0 */2 * wed"), Utc(2027y / 1 / 13));
}

TEST(Schedule, RefusesWhatIsNoSchedule) {
  for (const char* cron : {"", "0 2 * *", "0 0 2 * * *", "60 * * * *", "* * 0 * *", "5-1 * * * *",
                           "*/0 * * * *", "1,,2 * * * *", "0 0 * mon *", "0 0 30 2 *"}) {
    EXPECT_THROW(Schedule(cron, "UTC"), InputError) << cron;
  }
  EXPECT_THROW(Schedule("0 2 * * *", "Berlin"), InputError);
}

TEST(Schedule, IsDueOnceEachDayWhenTheClocksChange) {
  const Schedule berlin("30 2 * * *", "Europe/Berlin");
  EXPECT_EQ(berlin.Show(berlin.Next(Utc(2027y / 3 / 27, 12))), "2027-03-28 03:00 CEST");
  for (const char* zone : {"Europe/Berlin", "America/New_York", "Australia/Lord_Howe"}) {
    for (int hour = 0; hour < 4; ++hour) {
      std::mt19937 random(hour);
      const Schedule nightly(std::format("{} {} * * *", random() % 60, hour), zone);
      int64_t time = nightly.Next(Utc(2027y / 1 / 1));
      for (int night = 0; night < 400; ++night) {
        const int64_t before = std::exchange(time, nightly.Next(time));
        ASSERT_EQ(nightly.Day(time), nightly.Day(before) + 1) << nightly.Show(time);
      }
    }
  }
}

TEST(Gate, AScoreThatIsMissingOrNoNumberFails) {
  proto::Gate gate;
  gate.set_max_kl(0.5);
  const auto failures = [&](const std::map<std::string, double>& metrics) {
    proto::JobResult scores;
    scores.mutable_metrics()->insert(metrics.begin(), metrics.end());
    return JudgeOutput({}, {&scores, nullptr}, gate).failed_gates_size();
  };
  EXPECT_EQ(failures({{"kl", 0.5}}), 0);
  EXPECT_EQ(failures({{"kl", 0.51}}), 1);
  EXPECT_EQ(failures({{"kl", NAN}}), 1);
  EXPECT_EQ(failures({}), 1);
  gate.Clear();
  gate.set_min_accuracy(0.5);
  gate.set_max_accuracy_drop(0.1);
  EXPECT_EQ(failures({{"tasks/a/accuracy", 0.6}, {"tasks/a/source_accuracy", 0.65}}), 0);
  EXPECT_EQ(failures({{"tasks/a/accuracy", 0.4}, {"tasks/a/source_accuracy", 0.65}}), 2);
  EXPECT_EQ(failures({{"tasks/a/accuracy", 0.7}, {"tasks/a/source_accuracy", 0.8}}), 0);
}

TEST(Redactor, LeavesNothingOfTheMachinesAndKeepsTheRest) {
  proto::RunRecord run;
  run.mutable_recipe()->set_model("/srv/Jane Doe/my model");
  run.add_named_workers("box7");
  run.add_named_workers("big box");
  Redactor redact;
  redact.Learn(run);
  redact.LearnSecret("s3cret");
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::map<std::string, std::string> cases = {
      {"/srv/Jane Doe/my model/config.json is bad", "./my model/config.json is bad"},
      {"worker box7 died; on big box: x", "worker [worker-1] died; on [worker-2]: x"},
      {"no room in '/home/jane/.cache/blob'.", "no room in '[folder]/blob'."},
      {"cannot copy [/home/bob/.cache/x] to ipv4:10.0.0.5:7070",
       "cannot copy [[folder]/x] to [host]"},
      {"in /home/jane: full", "in [path]: full"},
      {"at head.example:7463, 10.1.2.3 or [::1]:80", "at [host], [host] or [host]"},
      {"get https://s3.example/a?b from s3://bucket/x", "get [url] from [url]"},
      {"Bearer s3cret hf_abcdefghijklmnopqrstuvwxyz", "Bearer [token] [token]"},
      {std::format("on {}.", host.data()), "on [host]."}};
  for (const auto& [text, expected] : cases) EXPECT_EQ(redact(text), expected);
  const std::string plain =
      "2027-01-04T02:00:00Z tune block 3, part 1/2: done in 0.52 s\n"
      "Qwen/Qwen3-4B@abc from hf://datasets/a/b: 'model.layers.0.mlp' at 50 %\n";
  EXPECT_EQ(redact(plain), plain);
}

TEST(Card, TakesOverTheLicenceHoweverTheSourcesCardWasSaved) {
  const std::string clean = InheritedMetadata("---\nlicense: mit\ntags: [a]\n---\n# Title\n");
  EXPECT_EQ(clean, "license: mit");
  EXPECT_EQ(InheritedMetadata("\xEF\xBB\xBF\r\n---\r\nlicense: mit\r\n---\r\n: : [\r\n"), clean);
  for (const char* card : {"", "# Title\nlicense: mit", "---\n[\n---\n", "---\n- a\n---\n"})
    EXPECT_EQ(InheritedMetadata(card), "") << card;
}

}  // namespace
}  // namespace quarry
