#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/file.h"
#include "coordinator/coordinator.h"
#include "proto/run.pb.h"
#include "rpc/client.h"

namespace quarry {

// Every command's arguments; main.cc says which takes which.
struct Arguments {
  fs::path recipe;
  std::vector<std::string> settings;
  std::string run;
  fs::path out;
  std::string coordinator;
  CoordinatorOptions serving{.listen = kDefaultAddress};
  std::optional<int32_t> priority;
  std::optional<uint32_t> share;
  // For certify, backup and restore.
  std::vector<std::string> hosts;
  fs::path file;
  // For gc.
  std::optional<uint64_t> keep_bytes;
  double grace_seconds = kGraceSeconds;
  std::string device = "cpu";
  // Zero: `quarry run` chooses.
  int workers = 0;
  // Zero: this machine's cores, shared among the workers.
  int threads = 0;
  // A limit on each worker's jobs. Zero: none.
  uint64_t memory_bytes = 0;
  double save_seconds = 60;
  // A worker's.
  std::string name;
  fs::path cache;
  uint64_t cache_limit = 50'000'000'000;
  double drain_seconds = 25;
  double idle_seconds = 0;
  bool json = false;
  bool wait = false;
  bool follow = false;
};

inline constexpr int kExitFailed = 1;
inline constexpr int kExitBadInput = 2;

// Each returns the exit status, or throws.
int RunCommand(const Arguments& arguments);
int PlanCommand(const Arguments& arguments);
int CoordinatorCommand(const Arguments& arguments);
int WorkerCommand(const Arguments& arguments);
int SubmitCommand(const Arguments& arguments);
int StatusCommand(const Arguments& arguments);
int LogsCommand(const Arguments& arguments);
int CancelCommand(const Arguments& arguments);
int ResumeCommand(const Arguments& arguments);
int FetchCommand(const Arguments& arguments);
int CertifyCommand(const Arguments& arguments);
int HealthCommand(const Arguments& arguments);
int GcCommand(const Arguments& arguments);
int BackupCommand(const Arguments& arguments);
int RestoreCommand(const Arguments& arguments);

// Shared by the commands above.

std::string NewRunId();

// Waits for a process that was just killed, and with `queues` for another `quarry run` too. An
// InputError if a coordinator has the home.
File LockHome(const Home& home, bool queues);
// For a coordinator that serves one command, with the home locked.
CoordinatorOptions PrivateCoordinator();

int ThreadsPerWorker(const Arguments& arguments);

// Shows a run's progress until it ends, calling `between` at every turn. Throws Interruption.
proto::RunStatus Follow(Client& client, const std::string& id,
                        const std::function<void()>& between = nullptr);

// Throws a run's error, unless it is done.
void RequireDone(const proto::RunStatus& status);

}  // namespace quarry
