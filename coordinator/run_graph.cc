#include "coordinator/run_graph.h"

#include <algorithm>

namespace quarry {
namespace {

// A tuning job reads three boundaries between blocks, while a fourth is being made.
uint64_t LeastTransientLimit(const proto::Plan& plan) { return 4 * plan.boundary_bytes(); }

}  // namespace

uint64_t EstimateDisk(const proto::Plan& plan, std::span<const proto::Job* const> jobs) {
  uint64_t kept = 0;
  uint64_t scratch = 0;
  uint64_t transient = 0;
  for (const proto::Job* job : jobs) {
    scratch = std::max(scratch, job->scratch_bytes());
    (job->transient() ? transient : kept) += job->result_bytes();
  }
  // Each output's chain has an input and an output of its own.
  const uint64_t chains = 2 * plan.boundary_bytes() * plan.outputs_size();
  return kept + scratch + std::min(transient, LeastTransientLimit(plan) + chains);
}

RunGraph::RunGraph(proto::Plan plan) : plan_(std::move(plan)) {
  for (const proto::Job& job : plan_.jobs()) {
    Node& node = nodes_.emplace_back();
    for (const auto& [name, key] : job.inputs()) node.needs.push_back(index_.at(key));
    for (const std::string& key : job.after()) node.needs.push_back(index_.at(key));
    index_[job.key()] = static_cast<int>(nodes_.size()) - 1;
  }
  for (int i = plan_.jobs_size() - 1; i >= 0; --i) {
    if (plan_.jobs(i).transient()) nodes_[i].transient_bytes = plan_.jobs(i).result_bytes();
    for (const std::string& key : plan_.jobs(i).by_products()) {
      nodes_[i].transient_bytes += nodes_[index_.at(key)].transient_bytes;
    }
    nodes_[i].path += plan_.jobs(i).cost();
    for (const int need : nodes_[i].needs) {
      nodes_[need].path = std::max(nodes_[need].path, nodes_[i].path);
    }
  }
}

void RunGraph::Update(const KeyTest& has_result) {
  for (Node& node : nodes_) node.wanted = false;
  for (const proto::PlannedOutput& output : plan_.outputs()) {
    nodes_[index_.at(output.assemble_key())].wanted = true;
    if (!output.score_key().empty()) nodes_[index_.at(output.score_key())].wanted = true;
  }
  pending_.clear();
  for (int i = plan_.jobs_size() - 1; i >= 0; --i) {
    nodes_[i].has_result = has_result(plan_.jobs(i).key());
    if (!nodes_[i].pending()) continue;
    pending_.push_back(&plan_.jobs(i));
    for (const int need : nodes_[i].needs) nodes_[need].wanted = true;
  }
  std::ranges::reverse(pending_);
}

const RunGraph::Node* RunGraph::Find(const std::string& key) const {
  const auto found = index_.find(key);
  return found == index_.end() ? nullptr : &nodes_[found->second];
}

const proto::Job* RunGraph::FindPending(const std::string& key) const {
  const Node* node = Find(key);
  return node != nullptr && node->pending() ? &plan_.jobs(index_.at(key)) : nullptr;
}

bool RunGraph::Wants(const std::string& key) const {
  const Node* node = Find(key);
  return node != nullptr && node->wanted;
}

void RunGraph::Hold(const std::string& key, const std::string& worker) {
  nodes_[index_.at(key)].holders.insert(worker);
}

std::vector<int> RunGraph::Startable(const KeyTest& is_running, int workers) const {
  // Each further worker needs the boundaries of a whole chain. It needs working files too, so half
  // of the spare room is left alone.
  const uint64_t further = plan_.boundary_bytes() * (plan_.chain() + 2) * (workers - 1);
  const uint64_t limit = LeastTransientLimit(plan_) + std::min(further, spare_bytes_ / 2);
  std::vector<int> startable;
  // Only what precedes a job counts against it, so what ran ahead never holds up what is behind.
  uint64_t alive = 0;
  for (int i = 0; i < plan_.jobs_size(); ++i) {
    const Node& node = nodes_[i];
    const proto::Job& job = plan_.jobs(i);
    if (!node.wanted) continue;
    if (node.has_result || is_running(job.key())) {
      if (job.transient() || !node.has_result) alive += node.transient_bytes;
      continue;
    }
    // The earliest job is exempt, so the limit can never stall a run.
    const bool fits = node.transient_bytes == 0 || &job == pending_.front() ||
                      alive + node.transient_bytes <= limit;
    if (fits && std::ranges::all_of(node.needs, [&](int n) { return nodes_[n].has_result; })) {
      startable.push_back(i);
    }
  }
  return startable;
}

uint64_t RunGraph::BytesToFetch(int index, const std::string& worker) const {
  uint64_t bytes = 0;
  for (const auto& [name, key] : plan_.jobs(index).inputs()) {
    const int input = index_.at(key);
    if (!nodes_[input].holders.contains(worker)) bytes += plan_.jobs(input).result_bytes();
  }
  return bytes;
}

const proto::Job* RunGraph::NextJob(const std::string& worker, const KeyTest& is_running,
                                    const std::function<bool(const proto::Job&)>& can_take,
                                    int workers) const {
  std::vector<int> jobs = Startable(is_running, workers);
  std::erase_if(jobs, [&](int i) { return !can_take(plan_.jobs(i)); });
  if (jobs.empty()) return nullptr;
  std::ranges::stable_sort(jobs, std::greater(), [&](int i) { return nodes_[i].path; });
  const int urgent = jobs.front();
  std::erase_if(jobs, [&](int i) {
    constexpr double kSlack = 1.5;
    const double cost = std::min(plan_.jobs(i).cost(), plan_.jobs(urgent).cost());
    return nodes_[urgent].path - nodes_[i].path > kSlack * cost;
  });
  return &plan_.jobs(std::ranges::min(jobs, {}, [&](int i) { return BytesToFetch(i, worker); }));
}

}  // namespace quarry
