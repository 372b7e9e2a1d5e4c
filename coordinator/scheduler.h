#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "coordinator/job_table.h"
#include "coordinator/pace.h"
#include "coordinator/run_graph.h"

namespace quarry {

struct SchedulerOptions {
  // A lease ends this long after its last heartbeat.
  double lease_seconds = 15;
  // A job's run fails at this many reported failures, or this many lost processes, in a row.
  // Saving state counts as progress and starts both counts anew.
  uint32_t max_failures = 3;
  uint32_t max_losses = 5;
  // Serves one `quarry run`: no earlier worker can return, and submitted runs are left to wait.
  bool attached = false;
};

// Decides which worker does which job. A state machine over its ledger and clock, with no threads
// or network of its own; callers serialize access. Whatever a method changes is durable when it
// returns. An unknown run id is an InputError.
class Scheduler {
 public:
  // Monotonic seconds.
  using Clock = std::function<double()>;

  Scheduler(Ledger& ledger, const BlobStore& store, Clock clock, SchedulerOptions options);

  // Starts a run, or restarts one that has ended. An InputError if the store has too little room.
  void Start(const std::string& id, const proto::Plan& plan);
  // Gives a run that is under way another plan, and frees what only the old one could use.
  void Replace(const std::string& id, const proto::Plan& plan);
  void Cancel(const std::string& id, const std::string& reason = "");

  // Null if there is no such run.
  const proto::RunRecord* FindRun(const std::string& id) const;
  const proto::RunRecord& GetRun(const std::string& id) const;
  // Null unless the run is under way.
  const proto::Plan* FindPlan(const std::string& id) const;
  std::vector<std::string> RunIds() const;
  proto::RunStatus Status(const std::string& id) const;
  std::vector<std::string> Log(const std::string& id, uint64_t from) const;

  // A worker that holds a lease is given the same one again. One with less memory than a job needs
  // leaves it to a larger worker, if there is one: the need is only an estimate.
  std::optional<proto::Assignment> Claim(const std::string& worker, uint64_t memory_bytes = 0);
  // Both return false, and change nothing, unless `token` is the job's present lease. Repeating an
  // accepted result returns true.
  bool Heartbeat(const std::string& key, uint64_t token, const proto::Progress& progress);
  bool Finish(const std::string& key, uint64_t token, const proto::Outcome& outcome);

  // Ends the leases of workers that are known to be dead, or have been silent too long.
  void LoseWorker(const std::string& worker);
  void ExpireLeases();

 private:
  struct Lease {
    uint64_t token = 0;
    std::string worker;
    double start = 0;
    double last_heard = 0;
    proto::Progress progress;
    // How far an earlier attempt had come.
    std::optional<double> first_fraction;
  };

  struct Worker {
    double last_heard = 0;
    uint64_t memory_bytes = 0;
  };

  struct ActiveRun {
    explicit ActiveRun(proto::Plan plan) : graph(std::move(plan)) {}

    RunGraph graph;
    std::set<std::string> executed;
    Pace pace;
    std::optional<double> first_claim;
  };

  void Load();
  // Returns the room that the run needs in the store.
  uint64_t Activate(const std::string& id, const proto::Plan& plan);
  void UpdateGraph(ActiveRun& run);
  proto::Assignment Assign(const std::string& key);
  void Accept(const std::string& key, proto::JobResult result);
  void Record(const std::string& key, const proto::JobResult& result, const Lease& lease);
  void Charge(const std::string& key, bool lost, const std::string& message);
  void RetryInLessMemory(const std::string& key);
  uint64_t MostMemory() const;
  void EndLease(const std::string& key);
  void LoseLeases(const std::function<bool(const Lease&)>& lost, const std::string& how);
  void FailRuns(const std::string& key, const std::string& error, bool invalid_input);
  void EndRun(const std::string& id, proto::RunStatus::State state, const std::string& error);
  // Draws the consequences of a change, and commits it.
  void Settle();

  // Null if no active run needs the job.
  const proto::Job* FindPending(const std::string& key) const;
  void Note(const std::string& id, const std::string& line);
  // Writes "LABEL: text" to the log of every run that needs the job.
  void NoteJob(const std::string& key, const std::string& text);

  Ledger& ledger_;
  const BlobStore& store_;
  Clock clock_;
  SchedulerOptions options_;
  JobTable jobs_;
  uint64_t last_token_ = 0;
  // Ids begin with the time, so both maps are oldest first.
  std::map<std::string, proto::RunRecord> runs_;
  std::map<std::string, ActiveRun> active_;
  // By job key.
  std::map<std::string, Lease> leases_;
  std::map<std::string, Worker> workers_;
};

}  // namespace quarry
