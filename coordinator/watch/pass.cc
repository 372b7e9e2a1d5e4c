#include "coordinator/watch/pass.h"

#include <algorithm>
#include <tuple>

#include "base/crash_point.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "coordinator/plan/planner.h"
#include "coordinator/watch/records.h"
#include "coordinator/watch/rules.h"
#include "coordinator/watch/schedule.h"
#include "proto/outcome.h"
#include "proto/tasks.pb.h"
#include "recipe/recipe.h"
#include "stages/abilities.h"

namespace quarry {
namespace {

using proto::RunStatus;
using proto::Verdict;

constexpr int kKeptNights = 30;

// A model is wanted, but not in this pass.
class Deferral : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// All that could make a failed run go otherwise.
std::string Setting(proto::Recipe recipe) {
  recipe.clear_model();
  return Hasher()
      .Update(QUARRY_VERSION)
      .Update(WorkerAbilities())
      .Update(RecipeText(recipe))
      .Finish();
}

bool FailedOnlyToPublish(const RunStatus& run) {
  return run.state() == RunStatus::FAILED && !run.outputs().empty() &&
         std::ranges::any_of(run.outputs(), [](const proto::FinishedOutput& output) {
           return output.failed_gates().empty() && output.published().empty();
         });
}

// A download failed, or an upgrade could not plan the run anew. An operator's cancel has no error.
bool EndedByChance(const RunStatus& run) {
  const std::string& error = run.error();
  if (run.state() == RunStatus::CANCELLED) return !error.empty();
  return error.starts_with("fetch ") || error.contains("cannot get ") ||
         error.contains("but the Hub cache has") ||
         error.contains("does not match the digest that");
}

class Pass {
 public:
  Pass(proto::WatchRecord record, const PassContext& context)
      : record_(std::move(record)), watch_(record_.watch()), context_(context) {
    if (record_.nights_size() >= kKeptNights) record_.mutable_nights()->DeleteSubrange(0, 1);
    night_ = record_.add_nights();
    night_->set_time(context.now);
    const int64_t day = Schedule(watch_.schedule(), watch_.time_zone()).Day(context.now);
    if (day != record_.day()) record_.clear_runs_that_day();
    record_.set_day(day);
    context.desk.Call(
        [&](Scheduler& scheduler) { releases_ = ReadReleases(scheduler, watch_.name()); });
  }

  proto::Night Make() && {
    std::vector<ListedModel> models;
    for (const std::string& author : Authors(watch_)) List(author, models);
    // So that the cap starves none, the oldest go first, and those that have had a run go last.
    std::ranges::sort(models, {}, [&](const ListedModel& own) {
      return std::tuple(!releases_[own.revision.id()].run().empty(), own.created,
                        own.revision.id());
    });
    for (std::set<std::string> seen; const ListedModel& model : models) {
      // Two sources may name one author in other letter case.
      if (!seen.insert(model.revision.id()).second) continue;
      CheckStop();
      Decide(model);
    }
    record_.set_done_until(context_.now);
    Store([](Scheduler&) {});
    return *night_;
  }

 private:
  void CheckStop() const {
    if (context_.stop.stop_requested() || Interrupted() != 0)
      throw Unavailable("the coordinator is stopping");
  }

  // The record and what `change` does make one commit.
  void Store(const std::function<void(Scheduler&)>& change) {
    if (context_.dry_run) return;
    context_.desk.Call([&](Scheduler& scheduler) {
      change(scheduler);
      WriteWatch(scheduler, record_);
    });
  }

  void List(const std::string& author, std::vector<ListedModel>& wanted) {
    std::vector<ListedModel> models;
    try {
      models = ListModels(author);
    } catch (const std::exception& error) {
      CheckStop();
      return night_->add_errors(Sendable(error.what()));
    }
    if (models.empty())
      return night_->add_errors(author + " has no models; check the name and its letter case");
    if (record_.new_authors().contains(author)) MarkHistory(author, models);
    std::ranges::copy_if(models, std::back_inserter(wanted),
                         [&](const ListedModel& own) { return Names(watch_, own); });
  }

  // Whatever their names, so that wider patterns do not bring the history in either.
  void MarkHistory(const std::string& author, const std::vector<ListedModel>& models) {
    const std::string since = std::format(
        "{:%FT%T}",
        std::chrono::sys_seconds(std::chrono::seconds(record_.new_authors().at(author))));
    Releases old;
    int left_out = 0;
    for (const ListedModel& model : models) {
      if (model.created >= since || releases_.contains(model.revision.id())) continue;
      old[model.revision.id()].set_commit(model.revision.commit());
      if (Names(watch_, model) && !Backfills(watch_, model)) ++left_out;
    }
    releases_.insert(old.begin(), old.end());
    record_.mutable_new_authors()->erase(author);
    if (left_out > 0) {
      Verdict& verdict = *night_->add_verdicts();
      verdict.set_model(author + "/*");
      verdict.set_reason(
          std::format("{} older than the watch; 'backfill' asks for such",
                      left_out == 1 ? "1 model is" : std::format("{} models are", left_out)));
    }
    Store([&](Scheduler& scheduler) {
      for (const auto& [id, release] : old) WriteRelease(scheduler, watch_.name(), id, release);
    });
  }

  Verdict& AddVerdict(const ListedModel& model, Verdict::Kind kind, const std::string& reason) {
    Verdict& verdict = *night_->add_verdicts();
    verdict.set_model(model.revision.id());
    verdict.set_commit(model.revision.commit());
    verdict.set_kind(kind);
    verdict.set_reason(Sendable(reason));
    return verdict;
  }

  // What is skipped is looked at in every pass, which costs few requests or none. So it is taken
  // as soon as an upgrade, another template or granted access allows.
  void Decide(const ListedModel& model) {
    proto::Release release = releases_[model.revision.id()];
    try {
      Consider(model, release);
    } catch (const Unavailable&) {
      throw;
    } catch (const InputError& error) {
      const std::string reason = Sendable(error.what());
      if (reason == release.skipped() && !context_.dry_run) return;
      AddVerdict(model, Verdict::SKIPPED, reason);
      release.set_skipped(reason);
      Store([&](Scheduler& scheduler) {
        WriteRelease(scheduler, watch_.name(), model.revision.id(), release);
      });
    } catch (const std::exception& error) {
      CheckStop();
      AddVerdict(model, Verdict::DEFERRED, error.what());
    }
  }

  // The weights of the commit that was last dealt with.
  static std::string KnownWeights(proto::HubRevision revision, const proto::Release& release) {
    if (!release.weights().empty()) return release.weights();
    revision.set_commit(release.commit());
    try {
      return HashWeights(revision);
    } catch (const InputError&) {
      return "";  // The history has been rewritten.
    }
  }

  void Consider(const ListedModel& model, proto::Release& release) {
    proto::RunRecord last;
    if (!release.run().empty())
      context_.desk.Call([&](Scheduler& scheduler) { last = scheduler.GetRun(release.run()); });
    const bool has_run = !release.run().empty();
    const bool is_new = release.commit().empty() || (!has_run && Backfills(watch_, model));
    const bool has_moved = release.commit() != model.revision.commit();
    const bool has_failed = has_run && last.status().state() == RunStatus::FAILED;
    if (!is_new && !has_moved && !has_failed && !EndedByChance(last.status())) return;

    CheckListed(watch_, model);
    proto::Recipe recipe = RecipeFor(watch_, model);
    const std::string setting = Setting(recipe);
    const std::string weights = HashWeights(model.revision);
    std::string reason;
    if (is_new) {
      reason = "it is new";
    } else if (weights != KnownWeights(model.revision, release)) {
      reason = "its weights have changed";
    } else if (has_failed && setting != release.setting()) {
      reason = "its run failed with another template or version";
    } else if (EndedByChance(last.status())) {
      reason = "its run was cut short";
    } else if (has_failed && last.recipe().has_publish() && FailedOnlyToPublish(last.status())) {
      reason = "its run could not publish";
      recipe = last.recipe();
    } else if (has_moved) {
      release.set_commit(model.revision.commit());
      release.set_weights(weights);
      release.clear_skipped();
      throw InputError("its weights are the same as before");
    } else {
      return;
    }
    // Its upload could land on top of the newer one.
    if (has_run && last.status().state() == RunStatus::RUNNING)
      throw Deferral(std::format("run {} is still on its earlier weights", release.run()));

    proto::Release next = release;
    next.set_commit(model.revision.commit());
    next.set_weights(weights);
    next.set_setting(setting);
    next.clear_skipped();
    Start(model, std::move(recipe), reason, std::move(next));
  }

  void Start(const ListedModel& model, proto::Recipe recipe, const std::string& reason,
             proto::Release release) {
    if (record_.runs_that_day() >= watch_.nightly_cap())
      throw Deferral(std::format("the nightly cap of {} is reached", watch_.nightly_cap()));
    context_.publisher.Authorize(recipe, /*is_operator=*/true);
    const proto::Plan plan =
        MakePlan(recipe, context_.dry_run ? std::nullopt : std::optional(context_.home));
    for (const proto::Job& job : plan.jobs()) {
      if (job.stage() != kFetchStage.name) continue;
      const proto::SourceFile file = ParseRecord<proto::FetchTask>(job.settings()).file();
      if (file.name().ends_with(".safetensors")) release.add_downloads(file.path());
    }
    release.set_run(NewRunId());
    proto::Urgency urgency;
    urgency.set_priority(watch_.priority());
    const auto count = [&]() -> Verdict& {
      record_.set_runs_that_day(record_.runs_that_day() + 1);
      return AddVerdict(model, Verdict::SUBMITTED, reason);
    };
    // A token or a full disk is no fault of the model's.
    try {
      context_.publisher.Check(plan);
      if (context_.dry_run) return void(count());
      CrashPoint("before-release");
      Store([&](Scheduler& scheduler) {
        scheduler.Start(release.run(), plan, urgency);
        WriteRelease(scheduler, watch_.name(), model.revision.id(), release);
        count().mutable_run()->set_id(release.run());
      });
      CrashPoint("after-release");
    } catch (const InputError& error) {
      throw Deferral(error.what());
    }
  }

  proto::WatchRecord record_;
  const proto::Watch& watch_;
  const PassContext& context_;
  proto::Night* night_;
  Releases releases_;
};

}  // namespace

proto::Night MakePass(proto::WatchRecord record, const PassContext& context) {
  return Pass(std::move(record), context).Make();
}

}  // namespace quarry
