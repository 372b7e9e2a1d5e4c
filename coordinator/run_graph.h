#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "coordinator/prefix_sums.h"
#include "proto/plan.pb.h"

namespace quarry {

// The most that these jobs of `plan` add to the store at one time, on one worker.
uint64_t EstimateDisk(const proto::Plan& plan, std::span<const proto::Job* const> jobs);

// What is so of a job, whichever run wants it.
struct JobState {
  bool has_result = false;
  bool running = false;
  bool parked = false;
};

// Which of a plan's jobs are still needed: those found by walking back from its outputs and
// stopping at results that exist. Resume, reuse between runs and rebuilding freed activations all
// follow. A change costs time only for the jobs that it affects.
class RunGraph {
 public:
  using JobTest = std::function<bool(const proto::Job&)>;

  // Jobs that could start and ask the same of a worker, by falling length of the path behind them.
  struct Queue {
    const proto::Job* example;
    std::set<std::pair<double, int>> jobs;
  };

  // Keys that this run has stopped needing, though another may not have.
  struct Leftovers {
    std::vector<std::string> transient_results;
    // With those that have lost an input.
    std::vector<std::string> running_jobs;
  };

  // Throws unless every job comes after those that it needs.
  RunGraph(proto::Plan plan, const std::function<JobState(const std::string& key)>& state);
  RunGraph(const RunGraph&) = delete;
  RunGraph& operator=(const RunGraph&) = delete;

  // Does nothing if the plan lacks the job.
  void Update(const std::string& key, const JobState& state);
  // Makes it need nothing.
  void Abandon() { WantOutputs(-1); }
  Leftovers TakeLeftovers() { return std::exchange(leftovers_, {}); }

  const proto::Plan& plan() const { return plan_; }
  // Whether it needs only the plan's awaited jobs. Those from `first_guess` on then stand for what
  // the next plan will have.
  bool awaits() const { return !plan_.awaited_keys().empty(); }
  int first_guess() const { return first_guess_; }
  // Those, and the pending jobs.
  std::vector<int> Unfinished() const;
  // Indices of the jobs that are needed and have no result, and of some of those.
  const std::set<int>& pending() const { return pending_; }
  const std::set<int>& running() const { return running_; }
  const std::set<int>& parked() const { return parked_; }
  const std::vector<Queue>& queues() const { return queues_; }
  size_t ready() const { return ready_; }
  // Of the pending jobs.
  size_t suiting_gpu() const { return suiting_gpu_; }
  std::vector<const proto::Job*> PendingJobs() const;

  bool Has(const std::string& key) const { return index_.contains(key); }
  // Null unless the job is pending.
  const proto::Job* FindPending(const std::string& key) const;
  // Whether a pending job reads this result.
  bool Wants(const std::string& key) const;

  // The room in the store beyond EstimateDisk, which further workers may use.
  void set_spare_bytes(uint64_t bytes) { spare_bytes_ = bytes; }

  // Records that `worker` has made or read this job's result.
  void Hold(const std::string& key, const std::string& worker);

  // Transient results pile up only as far as `workers` can use them.
  bool HasRoomFor(int job, int workers) const;
  // Whether all that is left waits for a parked job.
  bool IsStuck(int workers) const;

  // The job that `worker` should start, or null: the one with the longest path of work behind it,
  // or one nearly as urgent whose inputs the worker holds. `is_able` is asked once for a queue.
  const proto::Job* NextJob(const std::string& worker, const JobTest& is_able, const JobTest& suits,
                            int workers) const;

 private:
  struct Node {
    std::vector<int> needs;
    std::vector<int> needed_by;
    // The cost of the longest run of jobs that begins with this one.
    double path = 0;
    // Of its result and its by-products, and how much of that counts as being in the store now.
    uint64_t transient_bytes = 0;
    uint64_t alive_bytes = 0;
    std::vector<std::string> holders;
    int queue = 0;
    // Pending jobs and outputs that need it, and its own needs that have no result.
    int wanted_by = 0;
    int missing = 0;
    JobState state;
    bool pending = false;
    bool ready = false;
  };

  const Node* Find(const std::string& key) const;
  void WantOutputs(int change);
  // Draws the consequences of a change to a node's counts or state.
  void Refresh(int first);
  void RefreshOne(int index, std::vector<int>& affected);
  uint64_t BytesToFetch(int index, const std::string& worker) const;

  proto::Plan plan_;
  std::unordered_map<std::string_view, int> index_;
  std::vector<Node> nodes_;
  std::set<int> pending_;
  std::set<int> running_;
  std::set<int> parked_;
  std::vector<Queue> queues_;
  int first_guess_ = 0;
  size_t ready_ = 0;
  size_t suiting_gpu_ = 0;
  PrefixSums alive_;
  Leftovers leftovers_;
  uint64_t spare_bytes_ = 0;
};

}  // namespace quarry
