#include "cli/commands.h"

#include <iostream>

#include "base/digest.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "base/threads.h"
#include "cli/deliver.h"
#include "cli/plan_view.h"
#include "cli/run_view.h"
#include "cli/table.h"
#include "coordinator/coordinator.h"
#include "coordinator/plan/planner.h"
#include "recipe/recipe.h"
#include "worker/memory.h"
#include "worker/worker.h"

namespace quarry {
namespace {

using proto::RunStatus;
using std::chrono::milliseconds;

// Passes each batch of news to `show`, across restarts of the coordinator, until the run ends.
RunStatus WatchToEnd(Client& client, const std::string& id,
                     const std::function<void(const proto::WatchReply&)>& show) {
  proto::WatchReply news;
  for (uint64_t lines = 0;; lines += news.log_size()) {
    if (Interrupted() != 0 ||
        !Persist([&] { news = client.Watch(id, lines, milliseconds(200)); })) {
      throw Interruption();
    }
    show(news);
    if (news.status().state() != RunStatus::RUNNING) return news.status();
  }
}

int Started(Client& client, RunStatus status, const Arguments& arguments) {
  if (!arguments.json) std::cout << status.id() << '\n' << std::flush;
  if (arguments.wait) status = Follow(client, status.id());
  if (arguments.json) std::cout << ReportJson(status);
  if (arguments.wait) {
    RequireDone(status);
    std::cerr << ResultText(status, {});
  }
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

std::string NewRunId() {
  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  return std::format("{:%Y%m%d-%H%M%S}-{}", now, RandomHex(3));
}

int ThreadsPerWorker(const Arguments& arguments) {
  if (arguments.threads > 0) return arguments.threads;
  return std::max(1, Cores() / std::max(1, arguments.workers));
}

RunStatus Follow(Client& client, const std::string& id, const std::function<void()>& between) {
  ProgressView view;
  return WatchToEnd(client, id, [&](const proto::WatchReply& news) {
    view.Show(news);
    if (between) between();
  });
}

void RequireDone(const RunStatus& status) {
  if (status.state() == RunStatus::DONE) return;
  if (status.invalid_input()) throw InputError("{}", status.error());
  if (status.state() == RunStatus::FAILED) throw std::runtime_error(status.error());
  throw std::runtime_error(
      std::format("run {} {}", status.id(),
                  status.state() == RunStatus::RUNNING ? "has not finished yet" : "was cancelled"));
}

int PlanCommand(const Arguments& arguments) {
  const proto::Plan plan = MakePlan(LoadRecipe(arguments.recipe, arguments.settings), std::nullopt);
  std::cout << (arguments.json ? PlanJson(plan) : PlanText(plan));
  return 0;
}

int CoordinatorCommand(const Arguments& arguments) {
  CatchInterrupts();
  const Home home;
  std::optional<File> lock = home.TryLock();
  // A coordinator that was just killed, or a client's look at the lock, lets go in a moment.
  for (int i = 0; !lock && i < 20 && Sleep(milliseconds(50)); ++i) lock = home.TryLock();
  if (!lock) {
    throw InputError("another quarry is using {}; stop it, or set QUARRY_HOME to another folder",
                     home.root().string());
  }
  const Coordinator coordinator(home, arguments.listen, {.lease_seconds = arguments.lease_seconds});
  std::cerr << "quarry: coordinator listening on " + coordinator.address() + '\n';
  while (Sleep(std::chrono::seconds(1))) {
  }
  return 0;
}

int WorkerCommand(const Arguments& arguments) {
  CatchInterrupts();
  Client client(Home(), arguments.coordinator);
  const bool limited = arguments.memory_bytes > 0;
  RunWorker(client, {ThreadsPerWorker(arguments), arguments.save_seconds,
                     limited ? arguments.memory_bytes : MachineMemory(), limited});
  return 0;
}

int SubmitCommand(const Arguments& arguments) {
  const proto::Recipe recipe = LoadRecipe(arguments.recipe, arguments.settings);
  Client client(Home(), arguments.coordinator);
  return Started(client, client.Submit(NewRunId(), recipe), arguments);
}

int ResumeCommand(const Arguments& arguments) {
  Client client(Home(), arguments.coordinator);
  return Started(client, client.Resume(arguments.run), arguments);
}

int StatusCommand(const Arguments& arguments) {
  Client client(Home(), arguments.coordinator);
  if (arguments.run.empty()) {
    const proto::RunList list = client.ListRuns();
    std::cout << (arguments.json ? RunListJson(list) : RunListText(list));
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
  RequireDone(status);
  for (const auto& output : status.outputs()) CheckDestination(arguments.out, output.name());
  Deliver({client}, status, arguments.out);
  std::cout << (arguments.json ? ReportJson(status) : ResultText(status, arguments.out));
  return 0;
}

}  // namespace quarry
