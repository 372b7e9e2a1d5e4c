#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/file.h"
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
  std::string listen = kDefaultAddress;
  std::string device = "cpu";
  // Zero: `quarry run` chooses.
  int workers = 0;
  // Zero: this machine's cores, shared among the workers.
  int threads = 0;
  // A limit on each worker's jobs. Zero: none.
  uint64_t memory_bytes = 0;
  double save_seconds = 60;
  double lease_seconds = 15;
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

// Shared by the commands above.

std::string NewRunId();
int ThreadsPerWorker(const Arguments& arguments);

// Shows a run's progress until it ends, calling `between` at every turn. Throws Interruption.
proto::RunStatus Follow(Client& client, const std::string& id,
                        const std::function<void()>& between = nullptr);

// Throws a run's error, unless it is done.
void RequireDone(const proto::RunStatus& status);

}  // namespace quarry
