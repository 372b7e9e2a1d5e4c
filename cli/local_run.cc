// `quarry run`: the real coordinator in this process, and real workers as its children.

#include <algorithm>
#include <csignal>
#include <iostream>
#include <map>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "base/threads.h"
#include "cli/commands.h"
#include "cli/deliver.h"
#include "coordinator/coordinator.h"
#include "coordinator/plan/planner.h"
#include "coordinator/report.h"
#include "recipe/recipe.h"
#include "stages/description.h"
#include "worker/memory.h"
#include "worker/process.h"
#include "worker/worker.h"

namespace quarry {
namespace {

// Keeps the asked number of workers alive.
class WorkerPool {
 public:
  WorkerPool(Coordinator& coordinator, const Arguments& arguments)
      : coordinator_(coordinator),
        size_(arguments.workers),
        words_({"worker", "--coordinator", coordinator.address(), "--threads",
                std::to_string(ThreadsPerWorker(arguments)), "--save-every",
                std::to_string(arguments.save_seconds), "--drain", "2"}) {
    if (arguments.memory_bytes > 0) {
      words_.insert(words_.end(), {"--memory", std::to_string(arguments.memory_bytes)});
    }
    Replenish();
  }
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;

  ~WorkerPool() {
    for (auto& [name, worker] : workers_) worker.Signal(SIGTERM);
    for (auto& [name, worker] : workers_) worker.Wait(std::chrono::seconds(5));
  }

  void Replenish() {
    std::erase_if(workers_, [&](auto& worker) {
      const std::optional<Process::Exit> exit = worker.second.Poll();
      if (!exit) return false;
      if (!exit->by_signal && exit->code != 0) throw std::runtime_error("a worker cannot run");
      coordinator_.Call([&](Scheduler& scheduler) { scheduler.LoseWorker(worker.first); });
      return true;
    });
    while (std::ssize(workers_) < size_) {
      std::vector<std::string> words = words_;
      words.insert(words.end(), {"--name", NewWorkerName()});
      workers_.try_emplace(words.back(), SiblingProgram("quarry"), words);
    }
  }

 private:
  Coordinator& coordinator_;
  int size_;
  std::vector<std::string> words_;
  // By name.
  std::map<std::string, Process> workers_;
};

// The workers share this machine's memory, and all may take the largest job at once.
Arguments FitWorkers(Arguments arguments, const proto::Plan& plan) {
  const uint64_t each = arguments.memory_bytes > 0
                            ? std::min(arguments.memory_bytes, plan.memory_bytes())
                            : plan.memory_bytes();
  const auto most = static_cast<int>(std::max<uint64_t>(1, MachineMemory() / each));
  if (arguments.workers == 0) {
    // Without activations, jobs spend most of their time on one thread: reading, hashing, syncing.
    const int wanted = plan.boundary_bytes() == 0 ? Cores() / std::max(1, arguments.threads) : 1;
    arguments.workers = std::clamp(wanted, 1, std::min(most, 8));
  }
  if (arguments.workers > most) {
    std::cerr << std::format(
        "quarry: {} of memory holds {} of these workers, so only those start\n",
        FormatBytes(MachineMemory()), most);
    arguments.workers = most;
  }
  return arguments;
}

bool NeedsWorkers(const proto::StageStatus& stage) {
  return stage.name() != kPublishStage.name &&
         stage.jobs().find_first_not_of('d') != std::string::npos;
}

}  // namespace

proto::RunStatus FollowWithWorkers(Client& client, Coordinator& coordinator, const std::string& id,
                                   const Arguments& arguments) {
  Arguments fitted = arguments;
  coordinator.Call([&](Scheduler& scheduler) {
    const proto::Plan* plan = scheduler.FindPlan(id);
    fitted.workers = plan == nullptr ? 0 : FitWorkers(arguments, *plan).workers;
  });
  // An idle worker takes more memory than an upload, so none starts for that alone.
  std::optional<WorkerPool> pool;
  const auto keep_workers = [&] {
    if (pool) return pool->Replenish();
    proto::RunStatus status;
    coordinator.Call([&](Scheduler& scheduler) { status = scheduler.Status(id); });
    if (std::ranges::any_of(status.stages(), NeedsWorkers)) pool.emplace(coordinator, fitted);
  };
  keep_workers();
  return Follow(client, id, keep_workers);
}

int RunCommand(const Arguments& arguments) {
  const proto::Recipe recipe = LoadRecipe(arguments.recipe, arguments.settings);
  const fs::path out =
      arguments.out.empty() ? "quarry-out" / arguments.recipe.stem() : arguments.out;
  const Home home;
  const File lock = LockHome(home, /*queues=*/true);
  // Planning can take long over new files, and until it is done there is nothing to stop in order.
  const proto::Plan plan = MakePlan(recipe, home.root());
  for (const proto::PlannedOutput& output : plan.outputs()) CheckDestination(out, output.name());

  CatchInterrupts();
  CoordinatorOptions options = PrivateCoordinator();
  if (arguments.dashboard) options.dashboard = "127.0.0.1:0";
  Coordinator coordinator(home, options);
  AnnounceDashboard(coordinator, home);
  Client client(home, coordinator.address());
  const BlobStore store(home.store());
  proto::SubmitRequest request;
  request.set_id(NewRunId());
  *request.mutable_recipe() = plan.recipe();
  proto::RunStatus status = client.Submit(request);
  for (std::set<std::string> remade;; status = client.Resume(request)) {
    try {
      if (!HasEnded(status))
        status = FollowWithWorkers(client, coordinator, request.id(), arguments);
      Deliver({client, &store}, status, out);
      break;
    } catch (const Interruption&) {
      DeliverLog(client, client.Cancel(request.id()).id(), out);
      std::cerr << "quarry: stopped; the same command goes on from here\n";
      return 128 + Interrupted();
    } catch (const DamagedBlob& error) {
      if (!remade.insert(error.blob().digest()).second) throw;
      std::cerr << std::format("quarry: {}, and is made again\n", error.what());
      client.CheckBlob(error.blob());
    }
  }
  return ShowResult(status, out, arguments);
}

}  // namespace quarry
