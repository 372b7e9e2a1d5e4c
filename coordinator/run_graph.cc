#include "coordinator/run_graph.h"

#include <algorithm>
#include <ranges>

namespace quarry {
namespace {

// A tuning job reads three boundaries between blocks, while a fourth is being made.
uint64_t LeastTransientLimit(const proto::Plan& plan) {
  return 4 * plan.boundary_bytes() + plan.held_bytes();
}

void SetMember(std::set<int>& set, int index, bool is_member) {
  is_member ? static_cast<void>(set.insert(index)) : static_cast<void>(set.erase(index));
}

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

RunGraph::RunGraph(proto::Plan plan, const std::function<JobState(const std::string&)>& state)
    : plan_(std::move(plan)), nodes_(plan_.jobs_size()), alive_(nodes_.size()) {
  for (int i = 0; i < plan_.jobs_size(); ++i) {
    const proto::Job& job = plan_.jobs(i);
    Node& node = nodes_[i];
    for (const auto& [name, key] : job.inputs()) node.needs.push_back(index_.at(key));
    for (const std::string& key : job.after()) node.needs.push_back(index_.at(key));
    for (const int need : node.needs) {
      nodes_[need].needed_by.push_back(i);
      if (!nodes_[need].state.has_result) ++node.missing;
    }
    node.state = state(job.key());
    index_[job.key()] = i;
    const auto queue = std::ranges::find_if(queues_, [&](const Queue& own) {
      return own.example->suits_gpu() == job.suits_gpu() &&
             std::ranges::equal(own.example->abilities(), job.abilities());
    });
    node.queue = static_cast<int>(queue - queues_.begin());
    if (queue == queues_.end()) queues_.push_back({&job});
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
  first_guess_ = awaits() ? 0 : plan_.jobs_size();
  for (const std::string& key : plan_.awaited_keys())
    first_guess_ = std::max(first_guess_, index_.at(key) + 1);
  WantOutputs(1);
  for (int i = 0; i < plan_.jobs_size(); ++i) {
    if (nodes_[i].wanted_by == 0) Refresh(i);
  }
}

void RunGraph::WantOutputs(int change) {
  const auto want = [&](const std::string& key) {
    if (key.empty()) return;
    nodes_[index_.at(key)].wanted_by += change;
    Refresh(index_.at(key));
  };
  std::ranges::for_each(plan_.awaited_keys(), want);
  if (awaits()) return;
  for (const proto::PlannedOutput& output : plan_.outputs()) {
    for (const std::string& key :
         {output.assemble_key(), output.score_key(), output.publish_key(), plan_.passage_key()}) {
      want(key);
    }
  }
}

void RunGraph::Update(const std::string& key, const JobState& state) {
  const auto found = index_.find(key);
  if (found == index_.end()) return;
  Node& node = nodes_[found->second];
  const bool had_result = std::exchange(node.state, state).has_result;
  Refresh(found->second);
  if (had_result == state.has_result) return;
  for (const int later : node.needed_by) {
    nodes_[later].missing += had_result ? 1 : -1;
    if (nodes_[later].missing <= 1 || nodes_[later].state.running) Refresh(later);
  }
}

void RunGraph::Refresh(int first) {
  for (std::vector<int> affected = {first}; !affected.empty();) {
    const int index = affected.back();
    affected.pop_back();
    RefreshOne(index, affected);
  }
}

void RunGraph::RefreshOne(int index, std::vector<int>& affected) {
  Node& node = nodes_[index];
  const proto::Job& job = plan_.jobs(index);
  const auto [has_result, running, parked] = node.state;
  const bool pending = node.wanted_by > 0 && !has_result;
  if (std::exchange(node.pending, pending) != pending) {
    const int change = pending ? 1 : -1;
    SetMember(pending_, index, pending);
    if (job.suits_gpu()) suiting_gpu_ += change;
    for (const int need : node.needs) {
      nodes_[need].wanted_by += change;
      if (nodes_[need].wanted_by <= 1) affected.push_back(need);
    }
  }
  SetMember(running_, index, pending && running);
  SetMember(parked_, index, pending && parked);
  const bool ready = pending && node.missing == 0 && !running && !parked;
  if (std::exchange(node.ready, ready) != ready) {
    ready_ += ready ? 1 : -1;
    auto& jobs = queues_[node.queue].jobs;
    ready ? static_cast<void>(jobs.emplace(-node.path, index))
          : static_cast<void>(jobs.erase({-node.path, index}));
  }
  const bool is_alive = node.wanted_by > 0 && (has_result ? job.transient() : running);
  const uint64_t bytes = is_alive ? node.transient_bytes : 0;
  alive_.Add(index, bytes - std::exchange(node.alive_bytes, bytes));

  if (has_result && job.transient() && node.wanted_by == 0)
    leftovers_.transient_results.push_back(job.key());
  if (running && (!pending || node.missing > 0)) leftovers_.running_jobs.push_back(job.key());
}

std::vector<int> RunGraph::Unfinished() const {
  std::vector<int> jobs(pending_.begin(), pending_.end());
  jobs.append_range(std::views::iota(first_guess_, plan_.jobs_size()));
  return jobs;
}

std::vector<const proto::Job*> RunGraph::PendingJobs() const {
  std::vector<const proto::Job*> jobs;
  jobs.reserve(pending_.size());
  for (const int index : pending_) jobs.push_back(&plan_.jobs(index));
  return jobs;
}

const RunGraph::Node* RunGraph::Find(const std::string& key) const {
  const auto found = index_.find(key);
  return found == index_.end() ? nullptr : &nodes_[found->second];
}

const proto::Job* RunGraph::FindPending(const std::string& key) const {
  const Node* node = Find(key);
  return node != nullptr && node->pending ? &plan_.jobs(static_cast<int>(node - nodes_.data()))
                                          : nullptr;
}

bool RunGraph::Wants(const std::string& key) const {
  const Node* node = Find(key);
  return node != nullptr && node->wanted_by > 0;
}

void RunGraph::Hold(const std::string& key, const std::string& worker) {
  const int index = index_.at(key);
  std::vector<std::string>& holders = nodes_[index].holders;
  if (plan_.jobs(index).result_bytes() > 0 && std::ranges::count(holders, worker) == 0)
    holders.push_back(worker);
}

bool RunGraph::HasRoomFor(int job, int workers) const {
  // The earliest job is exempt, so the limit can never stall a run.
  if (nodes_[job].transient_bytes == 0 || job == *pending_.begin()) return true;
  // Each further worker needs the boundaries of a whole chain. It needs working files too, so half
  // of the spare room is left alone. A parked job holds its inputs as a worker would.
  const uint64_t chains = std::max(workers, 1) - 1 + parked_.size();
  const uint64_t further = plan_.boundary_bytes() * (plan_.chain() + 2) * chains;
  const uint64_t limit = LeastTransientLimit(plan_) + std::min(further, spare_bytes_ / 2);
  // Only what precedes a job counts against it, so what ran ahead never holds up what is behind.
  return alive_.Before(job) + nodes_[job].transient_bytes <= limit;
}

bool RunGraph::IsStuck(int workers) const {
  const auto can_start = [&](const Queue& queue) {
    return std::ranges::any_of(queue.jobs,
                               [&](const auto& job) { return HasRoomFor(job.second, workers); });
  };
  return !parked_.empty() && running_.empty() && std::ranges::none_of(queues_, can_start);
}

uint64_t RunGraph::BytesToFetch(int index, const std::string& worker) const {
  uint64_t bytes = 0;
  // Its inputs come first among its needs.
  for (const int input : std::span(nodes_[index].needs).first(plan_.jobs(index).inputs_size())) {
    if (std::ranges::count(nodes_[input].holders, worker) == 0)
      bytes += plan_.jobs(input).result_bytes();
  }
  return bytes;
}

const proto::Job* RunGraph::NextJob(const std::string& worker, const JobTest& is_able,
                                    const JobTest& suits, int workers) const {
  // Of each queue. It bounds the time that a claim takes.
  constexpr int kCandidates = 32;
  std::vector<std::pair<double, int>> jobs;
  for (const Queue& queue : queues_) {
    if (queue.jobs.empty() || !is_able(*queue.example)) continue;
    int found = 0;
    for (auto job = queue.jobs.begin(); job != queue.jobs.end() && found < kCandidates; ++job) {
      if (!HasRoomFor(job->second, workers)) continue;
      ++found;
      if (!suits(plan_.jobs(job->second))) continue;
      jobs.push_back(*job);
      if (BytesToFetch(job->second, worker) == 0) break;
    }
  }
  if (jobs.empty()) return nullptr;
  std::ranges::sort(jobs);
  const int urgent = jobs.front().second;
  std::erase_if(jobs, [&](const auto& job) {
    constexpr double kSlack = 1.5;
    const double cost = std::min(plan_.jobs(job.second).cost(), plan_.jobs(urgent).cost());
    return nodes_[urgent].path - nodes_[job.second].path > kSlack * cost;
  });
  const auto fetched = [&](const auto& job) { return BytesToFetch(job.second, worker); };
  return &plan_.jobs(std::ranges::min(jobs, {}, fetched).second);
}

}  // namespace quarry
