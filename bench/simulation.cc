#include "bench/simulation.h"

#include <map>
#include <set>

#include "bench/memory_ledger.h"
#include "coordinator/scheduler.h"
#include "store/blob_store.h"

namespace quarry {
namespace {

class Simulation {
 public:
  Simulation(const proto::Plan& plan, const Cluster& cluster) : plan_(plan), cluster_(cluster) {
    for (const proto::Job& job : plan.jobs()) jobs_[job.key()] = &job;
    for (int i = 0; i < cluster.workers; ++i) workers_[std::to_string(i)] = {};
  }

  Simulated Run() {
    scheduler_.Start("run", plan_);
    while (scheduler_.FindPlan("run") != nullptr) {
      for (auto& [name, worker] : workers_) {
        if (!worker.assignment) Claim(name, worker);
      }
      if (events_.empty()) throw std::logic_error("the run stalled");
      const auto event = events_.extract(events_.begin());
      result_.seconds = event.key();
      event.mapped()();
    }
    return result_;
  }

 private:
  struct Worker {
    std::optional<proto::Assignment> assignment;
    std::set<std::string> held;
  };

  // Returns when the transfer ends.
  double Move(uint64_t bytes) {
    result_.moved_bytes += bytes;
    link_free_ = std::max(link_free_, result_.seconds) +
                 static_cast<double>(bytes) / cluster_.bytes_per_second;
    return link_free_;
  }

  void Claim(const std::string& name, Worker& worker) {
    worker.assignment = scheduler_.Claim({name});
    if (!worker.assignment) return;
    const proto::Job& job = worker.assignment->job();
    uint64_t bytes = job.source_bytes();
    for (const auto& [input, key] : job.inputs()) {
      if (worker.held.insert(key).second) bytes += jobs_.at(key)->result_bytes();
    }
    events_.emplace(Move(bytes) + cluster_.seconds(job),
                    [&, &assignment = *worker.assignment] { Store(worker, assignment); });
  }

  void Store(Worker& worker, const proto::Assignment& assignment) {
    proto::Outcome outcome;
    auto& by_products = *outcome.mutable_result()->mutable_by_products();
    uint64_t bytes = assignment.job().result_bytes();
    worker.held.insert(assignment.job().key());
    for (const std::string& key : assignment.job().by_products()) {
      by_products[key] = {};
      bytes += jobs_.at(key)->result_bytes();
      worker.held.insert(key);
    }
    events_.emplace(Move(bytes), [&, outcome] {
      scheduler_.Finish(assignment.job().key(), assignment.token(), outcome);
      scheduler_.Commit();
      worker.assignment.reset();
      uint64_t alive = 0;
      ledger_.Scan("result/", "", [&](const std::string& key, const std::string&) {
        if (jobs_.at(key)->transient()) alive += jobs_.at(key)->result_bytes();
      });
      result_.transient_bytes = std::max(result_.transient_bytes, alive);
    });
  }

  const proto::Plan& plan_;
  const Cluster& cluster_;
  std::map<std::string, const proto::Job*> jobs_;
  std::map<std::string, Worker> workers_;
  std::multimap<double, std::function<void()>> events_;
  double link_free_ = 0;
  Simulated result_;
  TempFolder folder_;
  BlobStore store_{folder_.path()};
  MemoryLedger ledger_;
  Scheduler scheduler_{ledger_, store_, [this] { return result_.seconds; }, {}};
};

}  // namespace

Simulated Simulate(const proto::Plan& plan, const Cluster& cluster) {
  return Simulation(plan, cluster).Run();
}

}  // namespace quarry
