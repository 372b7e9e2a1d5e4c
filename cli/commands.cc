#include "cli/commands.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/interrupt.h"
#include "cli/deliver.h"
#include "cli/plan_view.h"
#include "cli/run_view.h"
#include "cli/session.h"
#include "cli/table.h"
#include "cli/upload.h"
#include "cli/watch_view.h"
#include "cli/worker_pool.h"
#include "coordinator/plan/planner.h"
#include "coordinator/report.h"
#include "recipe/recipe.h"

namespace quarry {
namespace {

using proto::RunStatus;
using std::chrono::milliseconds;

proto::SubmitRequest Request(const std::string& id, const Arguments& arguments) {
  proto::SubmitRequest request;
  request.set_id(id);
  if (arguments.priority) request.mutable_urgency()->set_priority(*arguments.priority);
  if (arguments.share) request.mutable_urgency()->set_share(*arguments.share);
  return request;
}

int Started(Client& client, RunStatus status, const Arguments& arguments) {
  if (!arguments.json) std::cout << status.id() << '\n' << std::flush;
  if (arguments.wait) status = Follow(client, status.id());
  if (arguments.json) std::cout << ReportJson(status);
  if (arguments.wait && !status.outputs().empty()) std::cerr << ResultText(status, {});
  if (arguments.wait) RequireDone(status);
  return 0;
}

void PrintLog(const proto::WatchReply& news) {
  for (const std::string& line : news.log()) std::cout << Printable(line) << '\n';
  std::cout << std::flush;
}

void PrintStatus(const RunStatus& status, const Arguments& arguments) {
  std::cout << (arguments.json ? ReportJson(status) : StatusText(status));
}

}  // namespace

int PlanCommand(const Arguments& arguments) {
  const proto::Plan plan = MakePlan(LoadRecipe(arguments.recipe, arguments.settings), std::nullopt);
  std::cout << (arguments.json ? PlanJson(plan) : PlanText(plan));
  return 0;
}

int SubmitCommand(const Arguments& arguments) {
  proto::SubmitRequest request = Request(NewRunId(), arguments);
  *request.mutable_recipe() = LoadRecipe(arguments.recipe, arguments.settings);
  Client client(Home(), arguments.coordinator);
  UploadFiles(client, request);
  return Started(client, client.Submit(request), arguments);
}

int ResumeCommand(const Arguments& arguments) {
  Client client(Home(), arguments.coordinator);
  proto::SubmitRequest request = Request(arguments.run, arguments);
  if (!arguments.settings.empty()) {
    *request.mutable_recipe() = ChangeRecipe(client.GetRecipe(arguments.run), arguments.settings);
    UploadFiles(client, request);
  }
  return Started(client, client.Resume(request), arguments);
}

int StatusCommand(const Arguments& arguments) {
  Client client(Home(), arguments.coordinator);
  if (arguments.run.empty()) {
    const proto::RunList list = client.ListRuns();
    std::cout << (arguments.json ? RunListJson(list)
                                 : RunListText(list) + LastNightsText(client.ListWatches()));
  } else {
    PrintStatus(client.Watch(arguments.run, 0, milliseconds(0)).status(), arguments);
  }
  return 0;
}

int LogsCommand(const Arguments& arguments) {
  Client client(Home(), arguments.coordinator);
  if (arguments.follow) {
    WatchToEnd(client, arguments.run, PrintLog);
  } else {
    PrintLog(client.Watch(arguments.run, 0, milliseconds(0)));
  }
  return 0;
}

int CancelCommand(const Arguments& arguments) {
  PrintStatus(Client(Home(), arguments.coordinator).Cancel(arguments.run), arguments);
  return 0;
}

int FetchCommand(const Arguments& arguments) {
  CatchInterrupts();
  Client client(Home(), arguments.coordinator);
  const RunStatus status = client.Watch(arguments.run, 0, milliseconds(0)).status();
  if (status.outputs().empty()) RequireDone(status);
  for (const auto& output : status.outputs()) CheckDestination(arguments.out, output.name());
  try {
    Deliver({client}, status, arguments.out);
  } catch (const DamagedBlob& error) {
    client.CheckBlob(error.blob());
    throw std::runtime_error(
        std::format("{}; `quarry resume {}` makes it again", error.what(), arguments.run));
  }
  return ShowResult(status, arguments.out, arguments);
}

int PublishCommand(const Arguments& arguments) {
  std::vector<std::string> settings = arguments.settings;
  if (!arguments.repo.empty())
    settings.push_back("publish.repo=" + nlohmann::json(arguments.repo).dump());
  RunStatus status;
  WithCoordinator(arguments, [&](Client& client, Coordinator* own) {
    proto::SubmitRequest request = Request(arguments.run, arguments);
    request.set_keep_outputs(true);
    *request.mutable_recipe() = ChangeRecipe(client.GetRecipe(arguments.run), settings);
    if (!request.recipe().has_publish())
      throw InputError("the run's recipe does not say where to publish; add --repo OWNER/NAME");
    if (!settings.empty()) UploadFiles(client, request);
    client.Resume(request);
    status = FollowAnywhere(client, own, arguments.run, arguments);
  });
  return ShowResult(status, {}, arguments);
}

}  // namespace quarry
