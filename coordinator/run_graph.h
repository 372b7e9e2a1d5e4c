#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "proto/plan.pb.h"

namespace quarry {

// The most that these jobs of `plan` add to the store at one time, on one worker.
uint64_t EstimateDisk(const proto::Plan& plan, std::span<const proto::Job* const> jobs);

// Which of a plan's jobs are still needed, found by walking back from its outputs and stopping at
// results that exist. Resume, reuse between runs and rebuilding freed activations all follow.
class RunGraph {
 public:
  using KeyTest = std::function<bool(const std::string& key)>;

  // Throws unless every job comes after those that it needs.
  explicit RunGraph(proto::Plan plan);
  RunGraph(const RunGraph&) = delete;
  RunGraph& operator=(const RunGraph&) = delete;

  // Call after results have come or gone.
  void Update(const KeyTest& has_result);

  const proto::Plan& plan() const { return plan_; }
  // In the plan's order. Empty once the run is done.
  const std::vector<const proto::Job*>& pending() const { return pending_; }

  // Null unless the job is pending.
  const proto::Job* FindPending(const std::string& key) const;
  // Whether a pending job reads this result.
  bool Wants(const std::string& key) const;

  // The room in the store beyond EstimateDisk, which further workers may use.
  void set_spare_bytes(uint64_t bytes) { spare_bytes_ = bytes; }

  // Records that `worker` has made or read this job's result.
  void Hold(const std::string& key, const std::string& worker);

  // The job that `worker` should start, or null: the one with the longest path of work behind it,
  // or one nearly as urgent whose inputs the worker holds. Transient results pile up only as far as
  // `workers` can use them.
  const proto::Job* NextJob(const std::string& worker, const KeyTest& is_running,
                            const std::function<bool(const proto::Job&)>& can_take,
                            int workers) const;

 private:
  struct Node {
    std::vector<int> needs;
    // The cost of the longest run of jobs that begins with this one.
    double path = 0;
    // Of its result and its by-products.
    uint64_t transient_bytes = 0;
    std::set<std::string> holders;
    bool has_result = false;
    bool wanted = false;

    bool pending() const { return wanted && !has_result; }
  };

  const Node* Find(const std::string& key) const;
  std::vector<int> Startable(const KeyTest& is_running, int workers) const;
  uint64_t BytesToFetch(int index, const std::string& worker) const;

  proto::Plan plan_;
  std::unordered_map<std::string, int> index_;
  std::vector<Node> nodes_;
  std::vector<const proto::Job*> pending_;
  uint64_t spare_bytes_ = 0;
};

}  // namespace quarry
