#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "coordinator/job_table.h"
#include "coordinator/pace.h"
#include "coordinator/roster.h"
#include "coordinator/run_graph.h"
#include "proto/trace.pb.h"

namespace quarry {

struct SchedulerOptions {
  // A lease ends this long after its last heartbeat, or after its job last got on.
  double lease_seconds = 15;
  double stall_seconds = 1800;
  // A job is parked at this many reported failures, or this many lost processes, in a row.
  // Saving state counts as progress and starts both counts anew.
  uint32_t max_failures = 3;
  uint32_t max_losses = 5;
  // A worker with this many strikes gets no job for this long.
  int max_strikes = 3;
  double aside_seconds = 600;
  // Past this, results that no running run has are dropped, the least recently used first.
  uint64_t store_limit = UINT64_MAX;
  // Serves one `quarry run`: no earlier worker can return, and submitted runs are left to wait.
  bool attached = false;
  // Hears each line of each run's log, without its time.
  std::function<void(const std::string& run, const std::string& line)> on_note;
};

// For monitoring. Pairs are for the CPU and for the GPU.
struct Census {
  std::array<uint64_t, 2> waiting{};
  std::array<uint64_t, 2> ready{};
  std::array<uint64_t, 2> running{};
  std::array<uint64_t, 2> parked{};
  std::array<uint64_t, 2> workers{};
  uint64_t runs = 0;
  uint64_t store_bytes = 0;
  // Since this scheduler was made.
  uint64_t completed = 0;
  uint64_t failed = 0;
};

std::string NewRunId();

// Decides which worker does which job. A state machine over its ledger and clock, with no threads
// or network of its own. The time of day serves only logs and traces. What a method changes or
// returns may be told to others only after Commit. An unknown run id is an InputError. Its parts
// are in scheduler/.
class Scheduler {
 public:
  // Monotonic seconds.
  using Clock = std::function<double()>;

  Scheduler(Ledger& ledger, const Store& store, Clock clock, SchedulerOptions options);

  // Makes all changes so far durable.
  void Commit();

  // Runs.

  // Starts a run, or restarts one that has ended. An InputError if the store has too little room.
  void Start(const std::string& id, proto::Plan plan, const proto::Urgency& urgency = {});
  // Gives a run that is under way another plan, and frees what only the old one could use.
  void Replace(const std::string& id, const proto::Plan& plan);
  // A run that has done the jobs that its plan awaits stays under way, until it is given the plan
  // that follows from their results, or the reason why there is none.
  std::vector<std::string> RunsToExtend() const;
  void Extend(const std::string& id, proto::Plan plan);
  void Fail(const std::string& id, const std::string& error, bool invalid_input);
  void Cancel(const std::string& id, const std::string& reason = "");

  // Null if there is no such run.
  const proto::RunRecord* FindRun(const std::string& id) const;
  const proto::RunRecord& GetRun(const std::string& id) const;
  // Null unless the run is under way.
  const proto::Plan* FindPlan(const std::string& id) const;
  // Null if no running run needs the job.
  const proto::Job* FindPending(const std::string& key) const;
  std::vector<std::string> RunIds() const;
  // Null if there is none.
  const proto::JobResult* FindResult(const std::string& key) const;

  // The failed runs whose logs are to be uploaded, until LogSent tells what became of that.
  const std::set<std::string>& unsent_logs() const { return unsent_logs_; }
  void LogSent(const std::string& id, const std::string& outcome);

  // Records of others, which share the scheduler's commits. Scan commits first.

  void Put(const std::string& key, std::optional<std::string> value);
  void Scan(const std::string& prefix, const Ledger::Visitor& visit);

  // Leases.

  // A worker that holds a lease is given the same one again. The assignment names no store.
  std::optional<proto::Assignment> Claim(const WorkerInfo& info);
  // If not, only a worker that holds a lease could be given a job.
  bool HasReadyJobs() const;
  // Whether a job has proved too large for the GPUs, and no other worker is there to take it.
  bool NeedsCpuWorker() const;
  // Both return false, and change nothing, unless `token` is the job's present lease. Repeating an
  // accepted result returns true.
  bool Heartbeat(const std::string& key, uint64_t token, const proto::Progress& progress);
  bool Finish(const std::string& key, uint64_t token, const proto::Outcome& outcome);

  // Ends the lease of a worker that is known to be dead.
  void LoseWorker(const std::string& worker);
  // Does what time has made due: ends silent and stalled leases, and keeps the store's limit.
  void Tick();

  // Reports.

  proto::RunStatus Status(const std::string& id) const;
  Census Count() const;
  const Roster& roster() const { return roster_; }
  // These commit first.
  proto::Trace Trace(const std::string& id);
  std::vector<std::string> Log(const std::string& id, uint64_t from);
  proto::Backup Dump();

  // The store.

  // Forgets the results and saved states that hold a damaged blob, so that they are made again.
  void DropBlob(const proto::Blob& blob);
  // Drops what no running run has, the least recently used first, until no more than this is left.
  // Both return the bytes that they free.
  uint64_t Evict(uint64_t keep_bytes);
  // Deletes those that nothing refers to.
  uint64_t Discard(const std::vector<proto::Blob>& blobs);

 private:
  struct Lease {
    uint64_t token = 0;
    std::string worker;
    double start = 0;
    double last_heard = 0;
    double last_moved = 0;
    proto::Progress progress;
    // How far an earlier attempt had come.
    std::optional<double> first_fraction;
    // Why it is about to end, if it has failed.
    std::string failure;
  };

  struct ActiveRun {
    ActiveRun(proto::Plan plan, const JobTable& jobs)
        : graph(std::move(plan), std::bind_front(&JobTable::State, &jobs)) {}

    RunGraph graph;
    std::set<const proto::Job*> executed;
    Pace pace;
    std::optional<double> first_claim;
    // Whether jobs that suit a GPU have been done without one, and with one.
    std::array<bool, 2> done_on{};
    uint64_t device_bytes = 0;
  };

  void Load();
  // Returns the room that the run needs in the store.
  uint64_t Activate(const std::string& id, proto::Plan plan);
  // Activates it with a clean record for each job. Returns the error if it lacks room.
  std::optional<std::string> Admit(const std::string& id, proto::Plan plan);
  void Announce(const std::string& id);
  void Deactivate(const std::string& id);
  void FailRuns(const std::string& key, const std::string& error);
  // A run whose jobs are done fails all the same if an output fails its gate.
  void EndRun(const std::string& id, proto::RunStatus::State state, std::string error);
  void ListOutputs(const proto::Plan& plan, proto::RunStatus& status) const;
  // Draws the consequences of a change.
  void Settle();
  void Release(const RunGraph::Leftovers& leftovers);
  uint64_t Room() const;
  // An InputError where admitting the plan would forget results that lie in a cluster's store.
  void RequireOwnStore(const proto::Plan& plan) const;
  proto::RunRecord& Change(const std::string& id);

  std::vector<ActiveRun*> ByUrgency();
  void Grant(const std::string& key, Worker& worker);
  proto::Assignment Assign(const std::string& key) const;
  void Accept(const std::string& key, proto::JobResult result);
  void Record(const std::string& key, const proto::JobResult& result, const Lease& lease);
  void NoteDevice(const std::string& id, const proto::Job& job, const proto::JobResult& result);
  void Blame(const std::string& key);
  // `kind` says what happened to the attempt.
  enum class Fault { kFailure, kCrash, kLostWorker };
  void Charge(const std::string& key, Fault kind, const std::string& message);
  void Park(const std::string& key, const std::string& reason);
  void RetryInLessMemory(const std::string& key);
  void RetryOffGpu(const std::string& key);
  void EndLease(const std::string& key);

  proto::Span SpanOf(const proto::Job& job, const Lease& lease, proto::Span::End end) const;
  void KeepSpan(const std::string& id, const proto::Job& job, const Lease& lease,
                proto::Span::End end);
  // Without spans, and with running jobs as waiting.
  proto::Trace TraceJobs(const RunGraph& graph) const;
  // For a run that is ending.
  void KeepTrace(const std::string& id);

  void ExplainWaiting(const RunGraph& graph, proto::RunStatus& status) const;
  std::string WhyQueued(const RunGraph& graph, int index) const;
  void Note(const std::string& id, const std::string& line);
  // Writes "LABEL: text" to the log of every run that needs the job.
  void NoteJob(const std::string& key, const std::string& text);
  // Before those logs name a worker, so that published copies can leave it out.
  void NameWorker(const std::string& key, const std::string& worker);

  Ledger& ledger_;
  const Store& store_;
  Clock clock_;
  SchedulerOptions options_;
  JobTable jobs_;
  uint64_t last_token_ = 0;
  // Ids begin with the time, so both maps are oldest first.
  std::map<std::string, proto::RunRecord> runs_;
  std::map<std::string, ActiveRun> active_;
  // The jobs of submitted runs, while those wait for their coordinator.
  std::set<std::string> dormant_;
  std::set<std::string> unsent_logs_;
  // Since the last commit.
  std::set<std::string> changed_runs_;
  // By job key.
  std::map<std::string, Lease> leases_;
  std::map<std::string, std::string> lacking_room_;
  Roster roster_;
  double next_eviction_ = 0;
  uint64_t completed_ = 0;
  uint64_t failed_ = 0;
};

}  // namespace quarry
