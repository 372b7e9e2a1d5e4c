// How jobs are given out, and what becomes of each attempt.

#include <algorithm>
#include <format>

#include "base/text.h"
#include "coordinator/scheduler.h"
#include "proto/outcome.h"

namespace quarry {
namespace {

void AvoidWorker(proto::AttemptRecord& attempts) {
  if (std::ranges::count(attempts.failed_on(), attempts.worker()) == 0)
    attempts.add_failed_on(attempts.worker());
}

// Nothing if a CPU made it.
std::optional<uint64_t> DeviceBytes(const proto::JobResult& result) {
  const auto found = result.metrics().find(kDeviceBytesMetric);
  if (found == result.metrics().end()) return std::nullopt;
  return found->second > 0 ? static_cast<uint64_t>(std::min(found->second, 1e18)) : 0;
}

}  // namespace

bool Scheduler::HasReadyJobs() const {
  return std::ranges::any_of(active_, [](const auto& run) { return run.second.graph.ready() > 0; });
}

bool Scheduler::NeedsCpuWorker() const {
  return std::ranges::any_of(jobs_.attempts(), [&](const auto& entry) {
    const auto& [key, attempts] = entry;
    const proto::Job* job = attempts.outgrown().empty() ? nullptr : FindPending(key);
    return job != nullptr && !roster_.HasAbleWorker(*job, attempts);
  });
}

std::vector<Scheduler::ActiveRun*> Scheduler::ByUrgency() {
  std::multimap<std::pair<int64_t, double>, ActiveRun*> order;
  for (auto& [id, run] : active_) {
    if (run.graph.ready() == 0) continue;
    const proto::Urgency& urgency = runs_.at(id).urgency();
    const double served =
        static_cast<double>(run.graph.running().size()) / std::max(1U, urgency.share());
    order.emplace(std::pair(-int64_t{urgency.priority()}, served), &run);
  }
  std::vector<ActiveRun*> runs;
  runs.reserve(order.size());
  for (const auto& [rank, run] : order) runs.push_back(run);
  return runs;
}

std::optional<proto::Assignment> Scheduler::Claim(const WorkerInfo& info) {
  Worker& worker = roster_.Hear(info, clock_());
  if (!worker.job.empty()) {
    leases_.at(worker.job).last_heard = worker.last_heard;
    return Assign(worker.job);
  }
  if (worker.aside_until > 0) return std::nullopt;
  const auto is_able = [&](const proto::Job& job) { return worker.IsAble(job); };
  const auto suits = [&](const proto::Job& job) {
    return roster_.Suits(worker, job, jobs_.Attempts(job.key()));
  };
  for (ActiveRun* run : ByUrgency()) {
    const proto::Job* job = run->graph.NextJob(worker.name, is_able, suits, roster_.size());
    if (job == nullptr) continue;
    if (!run->first_claim) run->first_claim = clock_();
    Grant(job->key(), worker);
    proto::Assignment assignment = Assign(job->key());
    if (assignment.has_saved_state()) NoteJob(job->key(), "going on from its saved state");
    return assignment;
  }
  return std::nullopt;
}

void Scheduler::Grant(const std::string& key, Worker& worker) {
  const double now = clock_();
  leases_[worker.job = key] = {++last_token_, worker.name, now, now, now};
  jobs_.batch()["token"] = std::to_string(last_token_);
  proto::AttemptRecord attempts = jobs_.Attempts(key);
  attempts.set_token(last_token_);
  attempts.set_worker(worker.name);
  attempts.set_worker_memory(worker.memory_bytes);
  if (attempts.has_saved_state() && !store_.Has(attempts.saved_state()))
    attempts.clear_saved_state();
  jobs_.SetAttempts(key, attempts);
}

proto::Assignment Scheduler::Assign(const std::string& key) const {
  proto::Assignment assignment;
  assignment.set_token(leases_.at(key).token);
  *assignment.mutable_job() = *FindPending(key);
  assignment.mutable_job()->clear_after();
  for (const auto& [name, input] : assignment.job().inputs()) {
    (*assignment.mutable_inputs())[name] = jobs_.Result(input)->result();
  }
  // The failures may be the saved state's own fault, so the last attempt goes without it.
  const proto::AttemptRecord& attempts = jobs_.Attempts(key);
  assignment.set_frugal(attempts.frugal());
  if (attempts.has_saved_state() && attempts.failures() + 1 < options_.max_failures) {
    *assignment.mutable_saved_state() = attempts.saved_state();
  }
  return assignment;
}

bool Scheduler::Heartbeat(const std::string& key, uint64_t token, const proto::Progress& progress) {
  const auto found = leases_.find(key);
  if (found == leases_.end() || found->second.token != token) return false;
  Lease& lease = found->second;
  lease.last_heard = clock_();
  if (Worker* worker = roster_.Find(lease.worker)) worker->last_heard = lease.last_heard;
  if (progress.has_waiting() && progress.waiting() != lease.progress.waiting()) {
    lease.progress.set_waiting(progress.waiting());
    if (!progress.waiting().empty()) NoteJob(key, "waits: " + progress.waiting());
  }
  // A job reports only between its steps, so any report shows that it is getting on.
  if (progress.ByteSizeLong() > 0 || !lease.progress.waiting().empty())
    lease.last_moved = lease.last_heard;
  if (progress.has_fraction()) {
    lease.progress.set_fraction(progress.fraction());
    if (!lease.first_fraction) {
      lease.first_fraction = jobs_.Attempts(key).has_saved_state() ? progress.fraction() : 0;
    }
  }
  if (progress.has_loss()) lease.progress.set_loss(progress.loss());
  for (const std::string& line : progress.log()) NoteJob(key, line);
  if (progress.has_saved_state() && store_.Has(progress.saved_state())) {
    proto::AttemptRecord attempts = jobs_.Attempts(key);
    *attempts.mutable_saved_state() = progress.saved_state();
    attempts.clear_failures();
    attempts.clear_losses();
    jobs_.SetAttempts(key, attempts);
    NoteJob(key, std::format("saved its state at {:.0f} %", 100 * lease.progress.fraction()));
  }
  return true;
}

bool Scheduler::Finish(const std::string& key, uint64_t token, const proto::Outcome& outcome) {
  const auto lease = leases_.find(key);
  if (lease == leases_.end() || lease->second.token != token) {
    const proto::ResultRecord* record = jobs_.Result(key);
    return record != nullptr && record->token() == token;
  }
  if (Worker* worker = roster_.Find(lease->second.worker)) worker->last_heard = clock_();
  if (!outcome.has_no_room()) lacking_room_.erase(key);
  if (outcome.has_result() && jobs_.InStore(outcome.result())) {
    Accept(key, outcome.result());
  } else if (outcome.has_result()) {
    Charge(key, Fault::kCrash, "its result is missing from the store");
  } else if (outcome.has_released()) {
    NoteJob(key, "handed back by a worker that is stopping");
    EndLease(key);
  } else if (outcome.has_no_room()) {
    const std::string why =
        std::format("worker {} has no room: {}", lease->second.worker, outcome.no_room());
    if (lacking_room_.insert_or_assign(key, why).second) NoteJob(key, "will be retried: " + why);
    proto::AttemptRecord attempts = jobs_.Attempts(key);
    NameWorker(key, attempts.worker());
    AvoidWorker(attempts);
    jobs_.SetAttempts(key, attempts);
    EndLease(key);
  } else if (outcome.has_out_of_memory()) {
    lease->second.failure = "it ran out of memory";
    RetryInLessMemory(key);
  } else if (outcome.has_invalid_input()) {
    lease->second.failure = outcome.invalid_input();
    FailRuns(key, outcome.invalid_input());
  } else {
    for (const auto& [name, input] : FindPending(key)->inputs()) jobs_.Revalidate(input);
    outcome.has_crash() ? Charge(key, Fault::kCrash, outcome.crash())
                        : Charge(key, Fault::kFailure, outcome.failure());
  }
  Settle();
  return true;
}

void Scheduler::Accept(const std::string& key, proto::JobResult result) {
  const Lease lease = leases_.at(key);
  const double seconds = clock_() - lease.start;
  for (auto& [id, run] : active_) {
    const proto::Job* job = run.graph.FindPending(key);
    if (job == nullptr) continue;
    KeepSpan(id, *job, lease, proto::Span::DONE);
    run.pace.Add(job->stage(), job->cost() * (1 - lease.first_fraction.value_or(0)), seconds);
    for (const auto& [name, input] : job->inputs()) run.graph.Hold(input, lease.worker);
    if (job->suits_gpu()) NoteDevice(id, *job, result);
  }
  std::string done = std::format("done in {:.2f} s", seconds);
  if (const auto bytes = DeviceBytes(result))
    done += std::format(", in {} of device memory", FormatBytes(*bytes));
  NoteJob(key, done);
  if (jobs_.Attempts(key).frugal()) {
    result.add_notes(FindPending(key)->label() +
                     " ran out of memory and was done in smaller slices, so its bytes may differ "
                     "from those of another run");
  }
  Blame(key);
  const auto& allowed = FindPending(key)->by_products();
  for (const auto& [other, made] : result.by_products()) {
    if (std::ranges::count(allowed, other) > 0 && FindPending(other) != nullptr &&
        jobs_.InStore(made)) {
      Record(other, made, lease);
    } else {
      for (const auto& [name, blob] : made.files()) jobs_.Discard(blob);
    }
  }
  result.clear_by_products();
  Record(key, result, lease);
  ++completed_;
}

void Scheduler::Record(const std::string& key, const proto::JobResult& result, const Lease& lease) {
  for (auto& [id, run] : active_) {
    const proto::Job* job = run.graph.FindPending(key);
    if (job == nullptr) continue;
    run.graph.Hold(key, lease.worker);
    proto::RunStatus& status = *Change(id).mutable_status();
    // The result may be freed before the run ends.
    for (const std::string& note : result.notes()) {
      if (std::ranges::count(status.notes(), note) == 0) status.add_notes(note);
    }
    if (run.executed.insert(job).second && status.executed_jobs() < status.total_jobs()) {
      status.set_executed_jobs(status.executed_jobs() + 1);
    }
  }
  proto::ResultRecord record;
  *record.mutable_result() = result;
  record.set_token(lease.token);
  record.set_used(last_token_);
  jobs_.SetResult(key, record);
  EndLease(key);
}

void Scheduler::NoteDevice(const std::string& id, const proto::Job& job,
                           const proto::JobResult& result) {
  ActiveRun& run = active_.at(id);
  const auto set_note = [&](const std::string& start, const std::string& rest) {
    auto& notes = *Change(id).mutable_status()->mutable_notes();
    const auto old = std::ranges::find_if(
        notes, [&](const std::string& note) { return note.starts_with(start); });
    (old == notes.end() ? *notes.Add() : *old) = start + rest;
  };
  const auto count = [&](const proto::Job& own, const proto::JobResult& made) {
    const std::optional<uint64_t> bytes = DeviceBytes(made);
    if (!std::exchange(run.done_on[bytes ? 1 : 0], true) && run.done_on[bytes ? 0 : 1]) {
      set_note("some jobs ran on a CPU and some on a GPU",
               ", so the bytes may differ from those of another run");
    }
    if (!bytes || *bytes <= run.device_bytes) return;
    run.device_bytes = *bytes;
    set_note("the most device memory that a job used was ",
             std::format("{}, for {}", FormatBytes(*bytes), own.label()));
  };
  if (!run.done_on[0] && !run.done_on[1]) {
    // What earlier runs left. A transient result may be a by-product, which has no metrics.
    for (const proto::Job& own : run.graph.plan().jobs()) {
      const proto::JobResult* made = FindResult(own.key());
      if (made != nullptr && own.suits_gpu() && !own.transient()) count(own, *made);
    }
  }
  count(job, result);
}

// Only a job that has now been done shows that its failures were their workers' fault.
void Scheduler::Blame(const std::string& key) {
  const proto::AttemptRecord& attempts = jobs_.Attempts(key);
  for (const std::string& name : attempts.failed_on()) {
    Worker* worker = roster_.Find(name);
    if (worker == nullptr || name == attempts.worker() || worker->built_in || options_.attached)
      continue;
    if (++worker->strikes < options_.max_strikes || worker->aside_until > 0) continue;
    worker->aside_until = clock_() + options_.aside_seconds;
    NameWorker(key, name);
    NoteJob(key, std::format("worker {} is set aside for {:.0f} s, as it fails jobs that others do",
                             name, options_.aside_seconds));
  }
  if (Worker* own = roster_.Find(attempts.worker())) {
    own->strikes = 0;
    own->did_last = true;
  }
}

void Scheduler::Charge(const std::string& key, Fault kind, const std::string& message) {
  ++failed_;
  if (const auto lease = leases_.find(key); lease != leases_.end()) lease->second.failure = message;
  proto::AttemptRecord attempts = jobs_.Attempts(key);
  if (std::cmp_greater_equal(attempts.history_size(),
                             options_.max_failures + options_.max_losses)) {
    attempts.mutable_history()->DeleteSubrange(0, 1);
  }
  attempts.add_history(
      kind == Fault::kLostWorker ? message : std::format("on {}: {}", attempts.worker(), message));
  NameWorker(key, attempts.worker());
  if (kind != Fault::kLostWorker) AvoidWorker(attempts);
  // A failure on a worker that has shown nothing better says little about the job.
  Worker* worker = roster_.Find(attempts.worker());
  const bool is_suspect =
      worker != nullptr && std::exchange(worker->did_last, false) != true && !worker->built_in;
  const bool lost = kind != Fault::kFailure;
  const proto::Job* job = FindPending(key);
  const bool counts =
      lost || !is_suspect || job == nullptr || !roster_.HasSoundWorker(*job, attempts);
  const uint32_t count = (counts ? 1 : 0) + (lost ? attempts.losses() : attempts.failures());
  lost ? attempts.set_losses(count) : attempts.set_failures(count);
  jobs_.SetAttempts(key, attempts);
  EndLease(key);
  if (count >= (lost ? options_.max_losses : options_.max_failures)) {
    Park(key, std::format("failed {} times: {}", count, message));
  } else {
    NoteJob(key, "will be retried: " + message);
  }
}

void Scheduler::Park(const std::string& key, const std::string& reason) {
  const proto::Job* job = FindPending(key);
  if (job == nullptr) return;
  proto::AttemptRecord attempts = jobs_.Attempts(key);
  attempts.set_parked(job->label() + " " + reason);
  jobs_.SetAttempts(key, attempts);
  NoteJob(key, "is parked while the other jobs go on: it " + reason);
}

void Scheduler::RetryInLessMemory(const std::string& key) {
  const proto::Job& job = *FindPending(key);
  proto::AttemptRecord attempts = jobs_.Attempts(key);
  const uint64_t had = attempts.worker_memory();
  const bool was_frugal = attempts.frugal();
  const Worker* worker = roster_.Find(attempts.worker());
  const bool on_gpu = worker != nullptr && worker->gpu && job.suits_gpu();
  if (was_frugal && on_gpu) return RetryOffGpu(key);
  attempts.set_frugal(true);
  if (was_frugal) attempts.set_too_little_memory(had);
  jobs_.SetAttempts(key, attempts);
  if (!was_frugal || had < roster_.MostMemory(job, attempts)) {
    EndLease(key);
    NoteJob(key, std::format("will be retried: it ran out of memory {}, and goes on {}",
                             on_gpu ? "on a GPU" : "at " + FormatBytes(had),
                             was_frugal ? "on a larger worker" : "in smaller slices"));
    return;
  }
  const std::string message = std::format(
      "ran out of memory even in the smallest slices, on the largest worker, which has {}. It "
      "needs about {}; give a worker more memory, run fewer on one machine, or lower "
      "calibration.tokens",
      FormatBytes(had), FormatBytes(job.memory_bytes()));
  // If it should have fitted, something else may have held the memory for a while.
  if (job.memory_bytes() <= had) return Charge(key, Fault::kCrash, "it " + message);
  EndLease(key);
  Park(key, message);
}

void Scheduler::RetryOffGpu(const std::string& key) {
  proto::AttemptRecord attempts = jobs_.Attempts(key);
  attempts.add_outgrown(attempts.worker());
  const std::string what = "it ran out of memory on a GPU even in the smallest slices";
  // `quarry run` starts a worker for it.
  if (!options_.attached && !roster_.HasAbleWorker(*FindPending(key), attempts)) {
    return Charge(key, Fault::kCrash,
                  what + "; add a worker with a larger GPU or none, or lower calibration.tokens");
  }
  jobs_.SetAttempts(key, attempts);
  EndLease(key);
  NoteJob(key, "will be retried: " + what + ", and goes on elsewhere");
}

void Scheduler::EndLease(const std::string& key) {
  const auto lease = leases_.extract(key);
  if (!lease) return;
  // A job that is done is no longer pending.
  for (const auto& [id, run] : active_) {
    if (const proto::Job* job = run.graph.FindPending(key))
      KeepSpan(id, *job, lease.mapped(), proto::Span::STOPPED);
  }
  if (Worker* worker = roster_.Find(lease.mapped().worker); worker != nullptr && worker->job == key)
    worker->job.clear();
  proto::AttemptRecord attempts = jobs_.Attempts(key);
  attempts.clear_token();
  attempts.clear_worker();
  attempts.clear_worker_memory();
  jobs_.SetAttempts(key, attempts);
}

void Scheduler::LoseWorker(const std::string& name) {
  const Worker* worker = roster_.Find(name);
  if (worker != nullptr && !worker->job.empty()) {
    Charge(std::string(worker->job), Fault::kLostWorker, std::format("worker {} died", name));
  }
  roster_.Forget(name);
  Settle();
}

void Scheduler::Tick() {
  const double now = clock_();
  for (auto next = leases_.begin(); next != leases_.end();) {
    const auto& [key, lease] = *next++;
    if (lease.last_heard < now - options_.lease_seconds) {
      Charge(std::string(key), Fault::kLostWorker,
             std::format("worker {} fell silent", lease.worker));
    } else if (lease.last_moved < now - options_.stall_seconds) {
      Charge(std::string(key), Fault::kCrash,
             std::format("it made no progress for {:.0f} s", options_.stall_seconds));
    }
  }
  roster_.ForgetSilent(now - options_.lease_seconds, now);
  std::erase_if(lacking_room_, [&](const auto& job) { return FindPending(job.first) == nullptr; });
  Settle();
  if (jobs_.bytes() > options_.store_limit && now >= next_eviction_) {
    next_eviction_ = now + 1;
    Evict(options_.store_limit);
  }
}

}  // namespace quarry
