// How runs stand, for people and for monitoring.

#include <algorithm>
#include <format>

#include "base/text.h"
#include "coordinator/scheduler.h"

namespace quarry {
namespace {

// "tune block 3 waits", "tune block 3 and 4 more jobs wait".
std::string Wait(const std::string& label, size_t count) {
  return count == 1 ? label + " waits" : std::format("{} and {} more wait", label, count - 1);
}

}  // namespace

proto::RunStatus Scheduler::Status(const std::string& id) const {
  proto::RunStatus status = GetRun(id).status();
  const auto found = active_.find(id);
  if (found == active_.end()) return status;
  const ActiveRun& run = found->second;
  const proto::Plan& plan = run.graph.plan();
  const std::vector<int> unfinished = run.graph.Unfinished();
  status.set_remaining_jobs(unfinished.size());

  std::string letters(plan.jobs_size(), 'd');
  std::map<std::string, double> costs;
  for (const int index : unfinished) {
    letters[index] = 'w';
    costs[plan.jobs(index).stage()] += plan.jobs(index).cost();
  }
  Pace pace = run.pace;
  for (const int index : run.graph.running()) {
    letters[index] = 'r';
    const proto::Job& job = plan.jobs(index);
    const Lease& lease = leases_.at(job.key());
    proto::RunningJob& running = *status.add_running();
    running.set_label(job.label());
    running.set_worker(lease.worker);
    running.set_fraction(lease.progress.fraction());
    if (lease.progress.has_loss()) running.set_loss(lease.progress.loss());
    if (!lease.progress.waiting().empty())
      status.add_waiting(job.label() + " waits: " + lease.progress.waiting());
    costs[job.stage()] -= job.cost() * lease.progress.fraction();
    const double done = lease.progress.fraction() - lease.first_fraction.value_or(0);
    if (done > 0) pace.Add(job.stage(), job.cost() * done, clock_() - lease.start);
  }
  std::map<std::string_view, proto::StageStatus*> stages;
  for (int i = 0; i < plan.jobs_size(); ++i) {
    proto::StageStatus*& stage = stages[plan.jobs(i).stage()];
    if (stage == nullptr) (stage = status.add_stages())->set_name(plan.jobs(i).stage());
    stage->mutable_jobs()->push_back(letters[i]);
  }
  if (const auto left = pace.Seconds(costs, clock_() - run.first_claim.value_or(0)))
    status.set_seconds_left(*left);
  ExplainWaiting(run.graph, status);
  return status;
}

void Scheduler::ExplainWaiting(const RunGraph& graph, proto::RunStatus& status) const {
  for (const int index : graph.parked()) {
    const proto::Job& job = graph.plan().jobs(index);
    const proto::AttemptRecord& attempts = jobs_.Attempts(job.key());
    proto::ParkedJob& parked = *status.add_parked();
    parked.set_label(job.label());
    *parked.mutable_history() = attempts.history();
    if (parked.history().empty()) parked.add_history(attempts.parked());
  }
  for (const auto& [key, why] : lacking_room_) {
    if (const proto::Job* job = graph.FindPending(key))
      status.add_waiting(job->label() + " waits: " + why);
  }
  for (const RunGraph::Queue& queue : graph.queues()) {
    if (queue.jobs.empty()) continue;
    const int first = queue.jobs.begin()->second;
    status.add_waiting(Wait(graph.plan().jobs(first).label(), queue.jobs.size()) + " for " +
                       WhyQueued(graph, first));
  }
  const size_t blocked =
      graph.pending().size() - graph.ready() - graph.running().size() - graph.parked().size();
  if (blocked > 0)
    status.add_waiting(std::format("{} of the jobs wait for the results of others", blocked));
}

std::string Scheduler::WhyQueued(const RunGraph& graph, int index) const {
  const proto::Job& job = graph.plan().jobs(index);
  if (!graph.HasRoomFor(index, roster_.size())) return "earlier activations to be used and freed";
  int able = 0;
  int usable = 0;
  int suited = 0;
  for (const auto& [name, worker] : roster_.all()) {
    if (!worker.IsAble(job)) continue;
    ++able;
    if (worker.aside_until > 0) continue;
    ++usable;
    // One is enough, and telling takes a look at every other worker.
    if (suited == 0 && worker.job.empty())
      suited = roster_.Suits(worker, job, jobs_.Attempts(job.key())) ? 1 : -1;
  }
  if (able == 0 && roster_.size() == 0) return "a worker; none is connected";
  if (able == 0)
    return "a worker of a version that has " +
           Join(std::vector(job.abilities().begin(), job.abilities().end()));
  if (usable == 0) return "a worker; all are set aside for failing jobs that others do";
  if (!roster_.HasAbleWorker(job, jobs_.Attempts(job.key())))
    return "a worker without a GPU, or with a larger one";
  if (suited >= 0) return "a worker to be free";
  if (!jobs_.Attempts(job.key()).failed_on().empty()) return "a worker that has not failed it";
  if (!jobs_.Attempts(job.key()).outgrown().empty()) return "a busy worker that it may fit";
  return std::format("a busy worker with {}{} of memory",
                     job.suits_gpu() && roster_.gpus() > 0 ? "a GPU and " : "",
                     FormatBytes(job.memory_bytes()));
}

Census Scheduler::Count() const {
  Census census{.runs = active_.size(),
                .store_bytes = jobs_.bytes(),
                .completed = completed_,
                .failed = failed_};
  census.workers[0] = roster_.size() - roster_.gpus();
  census.workers[1] = roster_.gpus();
  for (const auto& [id, run] : active_) {
    const RunGraph& graph = run.graph;
    const auto device = [&](int index) { return graph.plan().jobs(index).suits_gpu() ? 1 : 0; };
    census.waiting[0] += graph.pending().size() - graph.suiting_gpu();
    census.waiting[1] += graph.suiting_gpu();
    for (const int index : graph.running()) ++census.running[device(index)];
    for (const int index : graph.parked()) ++census.parked[device(index)];
    for (const RunGraph::Queue& queue : graph.queues())
      census.ready[queue.example->suits_gpu() ? 1 : 0] += queue.jobs.size();
  }
  for (const int own : {0, 1})
    census.waiting[own] -= census.ready[own] + census.running[own] + census.parked[own];
  return census;
}

}  // namespace quarry
