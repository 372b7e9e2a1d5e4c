#include "coordinator/publish/publisher.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <ranges>

#include "base/digest.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "coordinator/gate.h"
#include "coordinator/pages/page.h"
#include "coordinator/publish/card.h"
#include "coordinator/report.h"
#include "hub/client.h"
#include "hub/http.h"
#include "proto/outcome.h"
#include "proto/publish.pb.h"
#include "recipe/recipe.h"
#include "stages/description.h"
#include "store/pieces.h"

namespace quarry {
namespace {

constexpr size_t kMostLogs = 10;
constexpr const char* kPageFile = "quarry/report.html";

std::string Subject(const proto::PublishTask& task) {
  if (task.has_base()) return task.base().id();
  // Folders in different places often share a name.
  return std::format("{} ({:.8})", WithoutPaths(task.recipe()).model(),
                     Hasher().Update(task.recipe().model()).Finish());
}

// A file in pieces has no digest yet, so each piece is checked while that is worked out.
UploadFile StoredFile(const Store& store, const std::string& name,
                      const std::vector<proto::Blob>& pieces, const std::function<void()>& tick) {
  UploadFile file{name, 0, pieces.front().digest()};
  // By the offset at which each ends.
  std::map<uint64_t, proto::Blob> ends;
  for (const proto::Blob& piece : pieces) ends.try_emplace(file.size += piece.size(), piece);
  if (pieces.size() > 1) {
    file.sha256.clear();
    file.check = [&store, pieces, tick] {
      for (const proto::Blob& piece : pieces) {
        tick();
        if (!IsIntact(store, piece)) throw DamagedBlob(piece);
      }
    };
  }
  file.read = [&store, ends](uint64_t offset) {
    const auto& [end, piece] = *ends.upper_bound(offset);
    return store.Read(piece, offset - (end - piece.size()));
  };
  return file;
}

// The run that has the job, after those before it that had the same work to do.
std::vector<std::string> RunsBehind(Scheduler& scheduler, const std::string& key) {
  const std::vector<std::string> all = scheduler.RunIds();
  const auto own = std::ranges::find_if(all, [&](const std::string& id) {
    const proto::Plan* plan = scheduler.FindPlan(id);
    return plan != nullptr &&
           std::ranges::count(plan->outputs(), key, &proto::PlannedOutput::publish_key) > 0;
  });
  if (own == all.end()) throw std::runtime_error("no run needs the job any more");
  google::protobuf::util::MessageDifferencer differ;
  differ.IgnoreField(proto::Recipe::descriptor()->FindFieldByName("publish"));
  differ.IgnoreField(proto::Data::descriptor()->FindFieldByName("gate"));
  std::vector<std::string> ids = {*own};
  for (const std::string& id : std::ranges::subrange(all.begin(), own) | std::views::reverse) {
    const proto::RunRecord& run = scheduler.GetRun(id);
    if (ids.size() < kMostLogs && run.status().executed_jobs() > 0 &&
        differ.Compare(run.recipe(), scheduler.GetRun(*own).recipe())) {
      ids.insert(ids.begin(), id);
    }
  }
  return ids;
}

}  // namespace

void Publisher::Authorize(proto::Recipe& recipe, bool is_operator) const {
  if (recipe.has_publish()) credentials_.Choose(*recipe.mutable_publish(), is_operator);
}

HubTarget Publisher::Target(const proto::Publish& target, const std::string& subject) const {
  return {.endpoint = HubEndpoint(),
          .id = target.repo(),
          .token = credentials_.Token(target),
          .is_private = target.private_(),
          .branch = target.branch(),
          .pull_request = target.pull_request(),
          .subject = subject,
          .others = target.overwrite() ? HubTarget::Others::kRemove : HubTarget::Others::kRefuse};
}

HubTarget Publisher::LogTarget(const proto::Publish& target) const {
  return {.endpoint = HubEndpoint(),
          .id = target.failed_logs(),
          .dataset = true,
          .token = credentials_.Token(target),
          .others = HubTarget::Others::kKeep};
}

void Publisher::Check(const proto::Publish& target, const std::string& subject) const {
  CheckTarget(Target(target, subject));
  if (target.has_failed_logs()) CheckTarget(LogTarget(target));
}

void Publisher::Check(const proto::Plan& plan) const {
  for (const proto::Job& job : plan.jobs()) {
    if (job.stage() != kPublishStage.name) continue;
    const auto task = ParseRecord<proto::PublishTask>(job.settings());
    Check(task.target(), Subject(task));
  }
}

Publisher::History Publisher::Recall(
    const std::function<std::vector<std::string>(Scheduler&)>& runs,
    const std::string& folder) const {
  Redactor redact;
  for (const std::string& token : credentials_.AllTokens()) redact.LearnSecret(token);
  History history;
  std::map<std::string, std::vector<std::string>> logs;
  desk_.Call([&](Scheduler& scheduler) {
    for (const std::string& id : runs(scheduler)) {
      redact.Learn(scheduler.GetRun(id));
      history.status = scheduler.GetRun(id).status();
      logs[id] = scheduler.Log(id, 0);
    }
    history.trace = scheduler.Trace(history.status.id());
  });
  for (const auto& [id, lines] : logs) {
    history.logs.push_back(
        InlineFile(std::format("{}/{}.log", folder, id), redact(Join(lines, "\n") + '\n')));
  }
  history.status.set_model(redact(history.status.model()));
  for (std::string& note : *history.status.mutable_notes()) note = redact(note);
  redact.Clean(history.trace);
  return history;
}

proto::JobResult Publisher::PublishOutput(const proto::Assignment& assignment,
                                          const std::function<void(double)>& progress) const {
  auto task = ParseRecord<proto::PublishTask>(assignment.job().settings());
  const auto& inputs = assignment.inputs();
  proto::FinishedOutput output =
      JudgeOutput(inputs.at("model"), {&inputs.at("score"), &inputs.at("passage")},
                  task.recipe().eval().gate());
  output.set_name(task.recipe().outputs(0).name());
  output.set_format(task.recipe().outputs(0).format());
  proto::JobResult result;
  if (!output.failed_gates().empty()) {
    result.add_notes(
        std::format("output '{}' is not published, as it failed its gate", output.name()));
    return result;
  }

  const HubTarget target = Target(task.target(), Subject(task));
  *task.mutable_recipe() = WithoutPaths(task.recipe());
  const std::string card = ModelCard(task, output);
  const std::string recipe = RecipeText(task.recipe());
  HubUpload upload{
      .files = {InlineFile("README.md", card), InlineFile(kRecipeFile, recipe)},
      .summary = std::format("Add {} as {}, {}", fs::path(target.subject).filename().string(),
                             output.format(), task.scheme())};
  // Not by its scores, whose last digits depend on the worker.
  Hasher identity;
  identity.Update(recipe);
  for (const auto& [name, pieces] : GroupPieces(output.files())) {
    upload.files.push_back(StoredFile(store_, name, pieces, [&] { progress(0); }));
    for (const proto::Blob& piece : pieces)
      identity.Update(std::format("\n{} {}", piece.digest(), name));
  }
  upload.identity = identity.Finish();

  const auto runs = [&](Scheduler& scheduler) {
    const std::string& key = assignment.job().key();
    std::vector<std::string> ids = RunsBehind(scheduler, key);
    for (const proto::PlannedOutput& planned : scheduler.FindPlan(ids.back())->outputs()) {
      if (planned.publish_key() == key && planned.has_budget())
        *output.mutable_budget() = planned.budget();
    }
    return ids;
  };
  History history = Recall(runs, kLogFolder);
  history.status.set_state(proto::RunStatus::DONE);
  *history.status.add_outputs() = output;
  upload.files.push_back(InlineFile(kReportFile, ReportJson(history.status)));
  upload.files.push_back(InlineFile(kPageFile, ReportHtml(history.status, history.trace)));
  std::ranges::move(history.logs, std::back_inserter(upload.files));
  result.set_url(Publish(target, upload, home_.publishing(), progress));
  return result;
}

Errands Publisher::errands() const {
  const auto publish = [this](const proto::Assignment& assignment,
                              const std::function<void(double)>& progress) {
    try {
      return PublishOutput(assignment, progress);
    } catch (const NetworkError&) {
      throw;
    } catch (const std::exception& error) {
      for (const auto& [name, blob] : assignment.inputs().at("model").files()) {
        progress(0);
        if (!IsIntact(store_, blob))
          desk_.Call([&](Scheduler& scheduler) { scheduler.DropBlob(blob); });
      }
      // As an InputError, a refusal would end the run, and with it the other outputs.
      throw std::runtime_error(error.what());
    }
  };
  return {{std::string(kPublishStage.name), publish}};
}

std::string Publisher::SendLog(const std::string& id, const std::stop_token& stop) const {
  proto::Recipe recipe;
  desk_.Call([&](Scheduler& scheduler) { recipe = scheduler.GetRun(id).recipe(); });
  History history = Recall([&](Scheduler&) { return std::vector{id}; }, "logs");
  const UploadFile& log = history.logs.front();
  const HubUpload upload{
      {log}, "Add the log of failed run " + id, std::format("{} {}", id, log.size)};
  return Publish(LogTarget(recipe.publish()), upload, home_.publishing(), [&](double) {
    if (stop.stop_requested()) throw Unavailable("the coordinator is stopping");
  });
}

void Publisher::SendLogs(const std::stop_token& stop) const {
  try {
    for (;;) {
      std::string id;
      desk_.Await(
          [&](Scheduler& scheduler, bool) {
            if (!scheduler.unsent_logs().empty()) id = *scheduler.unsent_logs().begin();
            return !id.empty();
          },
          INFINITY);
      std::string outcome;
      try {
        outcome = "its log is at " + SendLog(id, stop);
      } catch (const std::exception& error) {
        if (Interrupted() != 0) return;
        outcome = Sendable(std::format("its log could not be uploaded: {}", error.what()));
      }
      desk_.Call([&](Scheduler& scheduler) { scheduler.LogSent(id, outcome); });
    }
  } catch (const Unavailable&) {
    return;
  }
}

}  // namespace quarry
