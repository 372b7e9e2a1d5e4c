#include "coordinator/run_graph.h"

#include <algorithm>

namespace quarry {
namespace {

// A tuning job reads three cached inputs, while a fourth is being made.
int TransientLimit(int workers) { return 1 + 4 * workers; }

}  // namespace

uint64_t EstimateDisk(std::span<const proto::Job* const> jobs) {
  uint64_t kept = 0;
  uint64_t scratch = 0;
  std::vector<uint64_t> transient;
  for (const proto::Job* job : jobs) {
    scratch = std::max(scratch, job->scratch_bytes());
    if (job->transient()) {
      transient.push_back(job->result_bytes());
    } else {
      kept += job->result_bytes();
    }
  }
  std::ranges::sort(transient, std::greater());
  transient.resize(TransientLimit(1));
  for (const uint64_t bytes : transient) kept += bytes;
  return kept + scratch;
}

RunGraph::RunGraph(proto::Plan plan) : plan_(std::move(plan)) {
  for (const proto::Job& job : plan_.jobs()) {
    Node& node = nodes_.emplace_back();
    for (const auto& [name, key] : job.inputs()) node.needs.push_back(index_.at(key));
    for (const std::string& key : job.after()) node.needs.push_back(index_.at(key));
    index_[job.key()] = static_cast<int>(nodes_.size()) - 1;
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

const proto::Job* RunGraph::NextJob(const KeyTest& is_running, int workers) const {
  int alive = 0;
  for (int i = 0; i < plan_.jobs_size(); ++i) {
    const proto::Job& job = plan_.jobs(i);
    if (job.transient() && nodes_[i].wanted && (nodes_[i].has_result || is_running(job.key()))) {
      ++alive;
    }
  }
  for (const proto::Job* job : pending_) {
    // The earliest job is exempt, so the limit can never stall a run.
    if (job->transient() && job != pending_.front() && alive >= TransientLimit(workers)) continue;
    const bool ready = std::ranges::all_of(Find(job->key())->needs,
                                           [&](int need) { return nodes_[need].has_result; });
    if (ready && !is_running(job->key())) return job;
  }
  return nullptr;
}

}  // namespace quarry
