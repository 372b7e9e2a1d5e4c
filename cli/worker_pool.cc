#include "cli/worker_pool.h"

#include <algorithm>
#include <csignal>
#include <iostream>
#include <memory>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "base/threads.h"
#include "cli/session.h"
#include "stages/description.h"
#include "worker/gpus.h"
#include "worker/memory.h"
#include "worker/process.h"
#include "worker/worker.h"

namespace quarry {
namespace {

// Keeps the asked workers alive. They take the devices in turn.
class WorkerPool {
 public:
  WorkerPool(Coordinator& coordinator, const Arguments& arguments)
      : coordinator_(coordinator),
        words_({"worker", "--coordinator", coordinator.address(), "--threads",
                std::to_string(ThreadsPerWorker(arguments)), "--save-every",
                std::to_string(arguments.save_seconds), "--drain", "2"}) {
    if (arguments.memory_bytes > 0) {
      words_.insert(words_.end(), {"--memory", std::to_string(arguments.memory_bytes)});
    }
    for (int i = 0; i < arguments.workers; ++i) {
      places_.emplace_back(arguments.devices[i % arguments.devices.size()]);
    }
    Replenish();
  }
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;

  ~WorkerPool() {
    for (Place& place : places_) {
      if (place.process) place.process->Signal(SIGTERM);
    }
    for (Place& place : places_) {
      if (place.process) place.process->Wait(std::chrono::seconds(5));
    }
  }

  void Replenish() {
    for (Place& place : places_) Reap(place);
    const auto gpus = std::ranges::count_if(places_, &Place::has_gpu);
    // Until the GPUs are through their checks, a CPU would be given their jobs.
    bool may_start_cpus = true;
    if (gpus > 0) {
      coordinator_.Call([&](Scheduler& scheduler) {
        may_start_cpus = scheduler.roster().gpus() >= gpus;
        if (gpus == std::ssize(places_) && scheduler.NeedsCpuWorker()) places_.emplace_back("cpu");
      });
    }
    for (Place& place : places_) {
      if (place.process || (!place.has_gpu() && !may_start_cpus)) continue;
      place.name = NewWorkerName();
      std::vector<std::string> words = words_;
      words.insert(words.end(), {"--device", place.device, "--name", place.name});
      place.process = std::make_unique<Process>(SiblingProgram("quarry"), words);
    }
  }

 private:
  struct Place {
    bool has_gpu() const { return device != "cpu"; }

    std::string device;
    std::string name;
    std::unique_ptr<Process> process;
  };

  void Reap(Place& place) {
    const std::optional<Process::Exit> exit = place.process ? place.process->Poll() : std::nullopt;
    if (!exit) return;
    place.process.reset();
    if (!exit->by_signal && exit->code != 0) {
      if (!place.has_gpu()) throw std::runtime_error("a worker cannot run");
      const std::string message = std::format(
          "no worker can run on {}; choose other devices, or the CPU, with --device", place.device);
      if (exit->code == kExitBadInput) throw InputError("{}", message);
      throw std::runtime_error(message);
    }
    coordinator_.Call([&](Scheduler& scheduler) { scheduler.LoseWorker(place.name); });
  }

  Coordinator& coordinator_;
  std::vector<std::string> words_;
  std::vector<Place> places_;
};

// What the workers of a plan must be fitted to.
struct Needs {
  uint64_t memory_bytes;
  // Without activations, jobs spend most of their time on one thread: reading, hashing, syncing.
  bool has_activations;
};

// The workers share this machine's memory, and all may take the largest job at once.
Arguments FitWorkers(Arguments arguments, const Needs& needs) {
  const uint64_t each = arguments.memory_bytes > 0
                            ? std::min(arguments.memory_bytes, needs.memory_bytes)
                            : needs.memory_bytes;
  const auto most = static_cast<int>(std::max<uint64_t>(1, MachineMemory() / each));
  std::vector<std::string>& devices = arguments.devices;
  if (devices.empty() && needs.has_activations) {
    devices = FindGpus();
    if (!devices.empty()) std::cerr << std::format("quarry: found {}\n", Join(devices));
  }
  if (devices.empty()) devices = {"cpu"};
  if (arguments.workers == 0 && devices == std::vector<std::string>{"cpu"}) {
    const int wanted = needs.has_activations ? 1 : Cores() / std::max(1, arguments.threads);
    arguments.workers = std::clamp(wanted, 1, std::min(most, 8));
  }
  if (arguments.workers == 0) arguments.workers = static_cast<int>(devices.size());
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
  std::optional<Needs> needs;
  coordinator.Call([&](Scheduler& scheduler) {
    if (const proto::Plan* plan = scheduler.FindPlan(id))
      needs = {plan->memory_bytes(), plan->boundary_bytes() > 0};
  });
  // An idle worker takes more memory than an upload, so none starts for that alone.
  std::optional<WorkerPool> pool;
  const auto keep_workers = [&] {
    if (pool) return pool->Replenish();
    proto::RunStatus status;
    coordinator.Call([&](Scheduler& scheduler) { status = scheduler.Status(id); });
    if (needs && std::ranges::any_of(status.stages(), NeedsWorkers))
      pool.emplace(coordinator, FitWorkers(arguments, *needs));
  };
  keep_workers();
  return Follow(client, id, keep_workers);
}

int ThreadsPerWorker(const Arguments& arguments) {
  if (arguments.threads > 0) return arguments.threads;
  return std::max(1, Cores() / std::max(1, arguments.workers));
}

proto::RunStatus FollowAnywhere(Client& client, Coordinator* own, const std::string& id,
                                const Arguments& arguments) {
  if (own == nullptr) {
    if (!arguments.devices.empty() || arguments.threads > 0 || arguments.memory_bytes > 0)
      std::cerr << "quarry: the cluster's workers keep their own devices, threads and memory\n";
    return Follow(client, id);
  }
  CatchInterrupts();
  return FollowWithWorkers(client, *own, id, arguments);
}

}  // namespace quarry
