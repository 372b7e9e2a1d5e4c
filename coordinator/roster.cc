#include "coordinator/roster.h"

#include <algorithm>
#include <tuple>

namespace quarry {

bool WorkerInfo::IsAble(const proto::Job& job) const {
  return abilities.empty() || std::ranges::all_of(job.abilities(), [&](const std::string& ability) {
           return abilities.contains(" " + ability + " ");
         });
}

bool WorkerInfo::IsAble(const proto::Job& job, const proto::AttemptRecord& attempts) const {
  return std::ranges::count(attempts.outgrown(), name) == 0 && IsAble(job);
}

void Roster::Count(const WorkerInfo& worker, int change) {
  if (!worker.built_in) computing_ += change;
  if (worker.gpu) gpus_ += change;
}

Worker& Roster::Hear(const WorkerInfo& info, double now) {
  const auto [found, is_new] = workers_.try_emplace(info.name);
  Worker& worker = found->second;
  if (!is_new) Count(worker, -1);
  Count(static_cast<WorkerInfo&>(worker) = info, 1);
  worker.last_heard = now;
  return worker;
}

Worker* Roster::Find(const std::string& name) {
  const auto found = workers_.find(name);
  return found == workers_.end() ? nullptr : &found->second;
}

void Roster::Forget(const std::string& name) {
  if (const auto node = workers_.extract(name)) Count(node.mapped(), -1);
}

void Roster::ForgetSilent(double since, double now) {
  for (auto next = workers_.begin(); next != workers_.end();) {
    auto& [name, worker] = *next++;
    if (worker.aside_until <= now) worker.aside_until = 0;
    if (worker.last_heard < since) Forget(name);
  }
}

bool Roster::Suits(const Worker& worker, const proto::Job& job,
                   const proto::AttemptRecord& attempts) const {
  if (std::ranges::count(attempts.outgrown(), worker.name) > 0) return false;
  const auto fit = [&](const Worker& own) {
    const bool enough =
        own.memory_bytes >= job.memory_bytes() &&
        (own.memory_bytes > attempts.too_little_memory() || attempts.too_little_memory() == 0);
    return std::tuple(enough ? UINT64_MAX : own.memory_bytes,
                      std::ranges::count(attempts.failed_on(), own.name) == 0,
                      own.gpu || !job.suits_gpu() || gpus_ == 0);
  };
  const auto own = fit(worker);
  return own == std::tuple(UINT64_MAX, true, true) ||
         std::ranges::none_of(workers_, [&](const auto& entry) {
           const Worker& other = entry.second;
           return other.aside_until == 0 && fit(other) > own && other.IsAble(job, attempts);
         });
}

bool Roster::HasSoundWorker(const proto::Job& job, const proto::AttemptRecord& attempts) const {
  return std::ranges::any_of(workers_, [&](const auto& entry) {
    const auto& [name, worker] = entry;
    return worker.did_last != false && worker.IsAble(job, attempts) &&
           std::ranges::count(attempts.failed_on(), name) == 0;
  });
}

bool Roster::HasAbleWorker(const proto::Job& job, const proto::AttemptRecord& attempts) const {
  return std::ranges::any_of(workers_,
                             [&](const auto& entry) { return entry.second.IsAble(job, attempts); });
}

uint64_t Roster::MostMemory(const proto::Job& job, const proto::AttemptRecord& attempts) const {
  uint64_t most = 0;
  for (const auto& [name, worker] : workers_) {
    if (worker.aside_until == 0 && worker.IsAble(job, attempts))
      most = std::max(most, worker.memory_bytes);
  }
  return most;
}

}  // namespace quarry
