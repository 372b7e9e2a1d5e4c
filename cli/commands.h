#pragma once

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
  // For eval and compare.
  std::vector<std::string> subjects;
  // For those and init.
  std::string source;
  // For publish.
  std::string repo;
  // For watch.
  std::string watch;
  bool dry_run = false;
  // For gc.
  std::optional<uint64_t> keep_bytes;
  double grace_seconds = kGraceSeconds;
  // For the workers that a command starts. Empty: every GPU, or else the CPU.
  std::vector<std::string> devices;
  // Zero: `quarry run` chooses.
  int workers = 0;
  // Zero: this machine's cores, shared among the workers.
  int threads = 0;
  // A limit on each worker's jobs. Zero: none.
  uint64_t memory_bytes = 0;
  double save_seconds = 60;
  // A worker's.
  std::string device = "cpu";
  std::string name;
  fs::path cache;
  uint64_t cache_limit = 50'000'000'000;
  double drain_seconds = 25;
  double idle_seconds = 0;
  // For run.
  bool dashboard = false;
  bool json = false;
  bool wait = false;
  bool follow = false;
};

inline constexpr int kExitFailed = 1;
inline constexpr int kExitBadInput = 2;
inline constexpr int kExitGate = 3;

// An output has failed its gate.
class GateFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Each returns the exit status, or throws.
int InitCommand(const Arguments& arguments);
int SchemaCommand(const Arguments& arguments);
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
int EvalCommand(const Arguments& arguments);
int CompareCommand(const Arguments& arguments);
int PublishCommand(const Arguments& arguments);
int WatchAddCommand(const Arguments& arguments);
int WatchListCommand(const Arguments& arguments);
int WatchRemoveCommand(const Arguments& arguments);
int WatchNowCommand(const Arguments& arguments);
int CertifyCommand(const Arguments& arguments);
int HealthCommand(const Arguments& arguments);
int GcCommand(const Arguments& arguments);
int BackupCommand(const Arguments& arguments);
int RestoreCommand(const Arguments& arguments);

}  // namespace quarry
