#include "coordinator/scheduler.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "base/text.h"

namespace quarry {
namespace {

using proto::RunStatus;

std::string LineNumber(uint64_t number) { return std::format("{:012}", number); }

// A copy of the keys, for loops that erase.
template <typename Map>
std::vector<std::string> Keys(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& [key, value] : map) keys.push_back(key);
  return keys;
}

}  // namespace

Scheduler::Scheduler(Ledger& ledger, const BlobStore& store, Clock clock, SchedulerOptions options)
    : ledger_(ledger),
      store_(store),
      clock_(std::move(clock)),
      options_(options),
      jobs_(ledger, store) {
  Load();
  Settle();
}

void Scheduler::Load() {
  ledger_.Scan("token", "",
               [&](auto&, const std::string& value) { last_token_ = std::stoull(value); });
  ledger_.Scan("run/", "", [&](const std::string& id, const std::string& value) {
    runs_[id] = ParseRecord<proto::RunRecord>(value);
  });
  ledger_.Scan("plan/", "", [&](const std::string& id, const std::string& value) {
    const bool orphan = runs_.at(id).attached();
    if (options_.attached && !orphan) return;
    Activate(id, ParseRecord<proto::Plan>(value));
    if (orphan) EndRun(id, RunStatus::CANCELLED, "its process was killed");
  });
  // Their workers may have lived on, so each gets a full term. Settle ends those no run needs.
  for (const auto& [key, attempts] : jobs_.attempts()) {
    if (attempts.token() == 0) continue;
    leases_[key] = {attempts.token(), attempts.worker(), clock_(), clock_()};
    workers_[attempts.worker()] = {clock_(), attempts.worker_memory()};
  }
}

uint64_t Scheduler::Activate(const std::string& id, const proto::Plan& plan) {
  ActiveRun& run = active_.try_emplace(id, plan).first->second;
  UpdateGraph(run);
  const uint64_t needed = EstimateDisk(plan, run.graph.pending());
  run.graph.set_spare_bytes(std::max(needed, store_.FreeBytes()) - needed);
  return needed;
}

void Scheduler::UpdateGraph(ActiveRun& run) {
  run.graph.Update([&](const std::string& key) { return jobs_.Result(key) != nullptr; });
}

void Scheduler::Start(const std::string& id, const proto::Plan& plan) {
  if (active_.contains(id)) return;
  for (const proto::Job& job : plan.jobs()) {
    const proto::ResultRecord* earlier = jobs_.Result(job.key());
    if (job.uncached() || (earlier != nullptr && earlier->result().provisional()))
      jobs_.DropResult(job.key());
    jobs_.Revalidate(job.key());
    proto::AttemptRecord attempts = jobs_.Attempts(job.key());
    attempts.clear_failures();
    attempts.clear_losses();
    if (!attempts.has_saved_state()) attempts.clear_frugal();
    attempts.clear_too_little_memory();
    jobs_.SetAttempts(job.key(), attempts);
  }
  if (const uint64_t needed = Activate(id, plan); needed > store_.FreeBytes()) {
    active_.erase(id);
    Settle();
    throw InputError("the run needs {} in {}, but {} is free; make room, or set QUARRY_HOME",
                     FormatBytes(needed), store_.root().string(), FormatBytes(store_.FreeBytes()));
  }

  proto::RunRecord& record = runs_[id];
  *record.mutable_recipe() = plan.recipe();
  record.set_attached(options_.attached);
  RunStatus& status = *record.mutable_status() = {};
  status.set_id(id);
  status.set_model(plan.recipe().model());
  status.set_total_jobs(plan.jobs_size());
  *status.mutable_notes() = plan.notes();
  jobs_.batch()["plan/" + id] = plan.SerializeAsString();
  Note(id, std::format("{}: {} of {} jobs to do", status.model(),
                       active_.at(id).graph.pending().size(), plan.jobs_size()));
  for (const std::string& note : plan.notes()) Note(id, "note: " + note);
  Settle();
}

void Scheduler::Replace(const std::string& id, const proto::Plan& plan) {
  const proto::Plan old = active_.at(id).graph.plan();
  EndRun(id, RunStatus::CANCELLED, "another version of Quarry planned it, so it is planned anew");
  std::set<std::string> keys;
  for (const proto::Job& job : plan.jobs()) keys.insert(job.key());
  for (const proto::Job& job : old.jobs()) {
    if (keys.contains(job.key()) || FindPending(job.key()) != nullptr) continue;
    if (job.transient()) jobs_.DropResult(job.key());
    jobs_.SetAttempts(job.key(), {});
  }
  Start(id, plan);
}

void Scheduler::Cancel(const std::string& id, const std::string& reason) {
  GetRun(id);
  if (!active_.contains(id)) return;
  EndRun(id, RunStatus::CANCELLED, reason);
  Settle();
}

const proto::RunRecord* Scheduler::FindRun(const std::string& id) const {
  const auto found = runs_.find(id);
  return found == runs_.end() ? nullptr : &found->second;
}

const proto::RunRecord& Scheduler::GetRun(const std::string& id) const {
  if (const proto::RunRecord* record = FindRun(id)) return *record;
  throw InputError("there is no run '{}'; `quarry status` lists them", id);
}

const proto::Plan* Scheduler::FindPlan(const std::string& id) const {
  const auto found = active_.find(id);
  return found == active_.end() ? nullptr : &found->second.graph.plan();
}

std::vector<std::string> Scheduler::RunIds() const { return Keys(runs_); }

RunStatus Scheduler::Status(const std::string& id) const {
  RunStatus status = GetRun(id).status();
  const auto found = active_.find(id);
  if (found == active_.end()) return status;
  const ActiveRun& run = found->second;
  status.set_remaining_jobs(run.graph.pending().size());

  Pace pace = run.pace;
  std::map<std::string, double> costs;
  std::map<std::string, proto::StageStatus*> stages;
  for (const proto::Job& job : run.graph.plan().jobs()) {
    proto::StageStatus*& stage = stages[job.stage()];
    if (stage == nullptr) (stage = status.add_stages())->set_name(job.stage());
    const bool pending = run.graph.FindPending(job.key()) != nullptr;
    const auto lease = pending ? leases_.find(job.key()) : leases_.end();
    stage->mutable_jobs()->push_back(!pending ? 'd' : lease != leases_.end() ? 'r' : 'w');
    if (pending) costs[job.stage()] += job.cost();
    if (lease == leases_.end()) continue;

    const proto::Progress& progress = lease->second.progress;
    proto::RunningJob& running = *status.add_running();
    running.set_label(job.label());
    running.set_worker(lease->second.worker);
    running.set_fraction(progress.fraction());
    if (progress.has_loss()) running.set_loss(progress.loss());
    costs[job.stage()] -= job.cost() * progress.fraction();
    const double done = progress.fraction() - lease->second.first_fraction.value_or(0);
    if (done > 0) pace.Add(job.stage(), job.cost() * done, clock_() - lease->second.start);
  }
  if (const auto left = pace.Seconds(costs, clock_() - run.first_claim.value_or(0))) {
    status.set_seconds_left(*left);
  }
  return status;
}

std::vector<std::string> Scheduler::Log(const std::string& id, uint64_t from) const {
  std::vector<std::string> lines;
  ledger_.Scan("log/" + id + "/", LineNumber(from),
               [&](auto&, const std::string& line) { lines.push_back(line); });
  return lines;
}

std::optional<proto::Assignment> Scheduler::Claim(const std::string& worker,
                                                  uint64_t memory_bytes) {
  workers_[worker] = {clock_(), memory_bytes};
  for (auto& [key, lease] : leases_) {
    if (lease.worker != worker) continue;
    lease.last_heard = clock_();
    return Assign(key);
  }
  const auto can_take = [&, largest = memory_bytes == MostMemory()](const proto::Job& job) {
    return largest || (memory_bytes >= job.memory_bytes() &&
                       memory_bytes > jobs_.Attempts(job.key()).too_little_memory());
  };
  for (auto& [id, run] : active_) {
    const proto::Job* job = run.graph.NextJob(
        worker, [&](const std::string& key) { return leases_.contains(key); }, can_take,
        static_cast<int>(workers_.size()));
    if (job == nullptr) continue;
    if (!run.first_claim) run.first_claim = clock_();
    leases_[job->key()] = {++last_token_, worker, clock_(), clock_()};
    proto::AttemptRecord attempts = jobs_.Attempts(job->key());
    attempts.set_token(last_token_);
    attempts.set_worker(worker);
    attempts.set_worker_memory(memory_bytes);
    if (attempts.has_saved_state() && !store_.Has(attempts.saved_state())) {
      attempts.clear_saved_state();
    }
    jobs_.SetAttempts(job->key(), attempts);
    jobs_.batch()["token"] = std::to_string(last_token_);
    proto::Assignment assignment = Assign(job->key());
    if (assignment.has_saved_state()) NoteJob(job->key(), "going on from its saved state");
    jobs_.Commit();
    return assignment;
  }
  return std::nullopt;
}

proto::Assignment Scheduler::Assign(const std::string& key) {
  proto::Assignment assignment;
  assignment.set_token(leases_.at(key).token);
  assignment.set_store(store_.root());
  *assignment.mutable_job() = *FindPending(key);
  for (const auto& [name, input] : assignment.job().inputs()) {
    (*assignment.mutable_inputs())[name] = jobs_.Result(input)->result();
  }
  // The failures may be the saved state's own fault, so the last attempt goes without it.
  const proto::AttemptRecord attempts = jobs_.Attempts(key);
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
  workers_[lease.worker].last_heard = lease.last_heard = clock_();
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
  jobs_.Commit();
  return true;
}

bool Scheduler::Finish(const std::string& key, uint64_t token, const proto::Outcome& outcome) {
  const auto lease = leases_.find(key);
  if (lease == leases_.end() || lease->second.token != token) {
    const proto::ResultRecord* record = jobs_.Result(key);
    return record != nullptr && record->token() == token;
  }
  if (outcome.has_result() && jobs_.InStore(outcome.result())) {
    Accept(key, outcome.result());
  } else if (outcome.has_result()) {
    Charge(key, /*lost=*/true, "its result is missing from the store");
  } else if (outcome.has_released()) {
    NoteJob(key, "handed back by a worker that is stopping");
    EndLease(key);
  } else if (outcome.has_out_of_memory()) {
    RetryInLessMemory(key);
  } else if (outcome.has_invalid_input()) {
    FailRuns(key, outcome.invalid_input(), /*invalid_input=*/true);
  } else {
    for (const auto& [name, input] : FindPending(key)->inputs()) jobs_.Revalidate(input);
    Charge(key, outcome.has_crash(), outcome.has_crash() ? outcome.crash() : outcome.failure());
  }
  Settle();
  return true;
}

void Scheduler::Accept(const std::string& key, proto::JobResult result) {
  const Lease& lease = leases_.at(key);
  const double seconds = clock_() - lease.start;
  for (auto& [id, run] : active_) {
    const proto::Job* job = run.graph.FindPending(key);
    if (job == nullptr) continue;
    run.pace.Add(job->stage(), job->cost() * (1 - lease.first_fraction.value_or(0)), seconds);
    for (const auto& [name, input] : job->inputs()) run.graph.Hold(input, lease.worker);
  }
  NoteJob(key, std::format("done in {:.2f} s", seconds));
  for (const auto& [other, made] : result.by_products()) {
    if (FindPending(other) != nullptr && jobs_.InStore(made)) {
      Record(other, made, lease);
    } else {
      jobs_.Discard(made);
    }
  }
  result.clear_by_products();
  if (jobs_.Attempts(key).frugal()) {
    result.add_notes(FindPending(key)->label() +
                     " ran out of memory and was done in smaller slices, so its bytes may differ "
                     "from those of another run");
  }
  Record(key, result, lease);
  leases_.erase(key);
}

void Scheduler::Record(const std::string& key, const proto::JobResult& result, const Lease& lease) {
  for (auto& [id, run] : active_) {
    if (run.graph.FindPending(key) == nullptr) continue;
    run.graph.Hold(key, lease.worker);
    RunStatus& status = *runs_.at(id).mutable_status();
    // The result may be freed before the run ends.
    for (const std::string& note : result.notes()) {
      if (std::ranges::count(status.notes(), note) == 0) status.add_notes(note);
    }
    if (run.executed.insert(key).second && status.executed_jobs() < status.total_jobs()) {
      status.set_executed_jobs(status.executed_jobs() + 1);
    }
    jobs_.batch()["run/" + id] = runs_.at(id).SerializeAsString();
  }
  proto::ResultRecord record;
  *record.mutable_result() = result;
  record.set_token(lease.token);
  jobs_.SetResult(key, record);
}

void Scheduler::Charge(const std::string& key, bool lost, const std::string& message) {
  EndLease(key);
  proto::AttemptRecord attempts = jobs_.Attempts(key);
  const uint32_t count = 1 + (lost ? attempts.losses() : attempts.failures());
  lost ? attempts.set_losses(count) : attempts.set_failures(count);
  jobs_.SetAttempts(key, attempts);
  const proto::Job* job = FindPending(key);
  if (job != nullptr && count >= (lost ? options_.max_losses : options_.max_failures)) {
    FailRuns(key, std::format("{} failed {} times: {}", job->label(), count, message), false);
  } else {
    NoteJob(key, std::format("will be retried: {}", message));
  }
}

uint64_t Scheduler::MostMemory() const {
  uint64_t most = 0;
  for (const auto& [name, worker] : workers_) most = std::max(most, worker.memory_bytes);
  return most;
}

void Scheduler::RetryInLessMemory(const std::string& key) {
  proto::AttemptRecord attempts = jobs_.Attempts(key);
  const uint64_t had = attempts.worker_memory();
  const bool was_frugal = attempts.frugal();
  attempts.set_frugal(true);
  if (was_frugal) attempts.set_too_little_memory(had);
  jobs_.SetAttempts(key, attempts);
  if (!was_frugal || had < MostMemory()) {
    EndLease(key);
    NoteJob(key,
            std::format("will be retried: it ran out of memory at {}, and goes on {}",
                        FormatBytes(had), was_frugal ? "on a larger worker" : "in smaller slices"));
    return;
  }
  const proto::Job& job = *FindPending(key);
  const std::string message = std::format(
      "ran out of memory even in the smallest slices, on the largest worker, which has {}. It "
      "needs about {}; give a worker more memory, run fewer on one machine, or lower "
      "calibration.tokens",
      FormatBytes(had), FormatBytes(job.memory_bytes()));
  // If it should have fitted, something else may have held the memory for a while.
  if (job.memory_bytes() <= had) return Charge(key, /*lost=*/true, "it " + message);
  FailRuns(key, job.label() + " " + message, /*invalid_input=*/false);
}

void Scheduler::EndLease(const std::string& key) {
  proto::AttemptRecord attempts = jobs_.Attempts(key);
  attempts.clear_token();
  attempts.clear_worker();
  attempts.clear_worker_memory();
  jobs_.SetAttempts(key, attempts);
  leases_.erase(key);
}

void Scheduler::LoseWorker(const std::string& worker) {
  workers_.erase(worker);
  LoseLeases([&](const Lease& lease) { return lease.worker == worker; }, "died");
}

void Scheduler::ExpireLeases() {
  const double limit = clock_() - options_.lease_seconds;
  std::erase_if(workers_, [&](const auto& worker) { return worker.second.last_heard < limit; });
  LoseLeases([&](const Lease& lease) { return lease.last_heard < limit; }, "fell silent");
}

void Scheduler::LoseLeases(const std::function<bool(const Lease&)>& lost, const std::string& how) {
  const size_t before = leases_.size();
  for (const std::string& key : Keys(leases_)) {
    const Lease& lease = leases_.at(key);
    if (lost(lease)) Charge(key, /*lost=*/true, std::format("worker {} {}", lease.worker, how));
  }
  if (leases_.size() != before) Settle();
}

void Scheduler::FailRuns(const std::string& key, const std::string& error, bool invalid_input) {
  for (const std::string& id : Keys(active_)) {
    if (active_.at(id).graph.FindPending(key) == nullptr) continue;
    runs_.at(id).mutable_status()->set_invalid_input(invalid_input);
    EndRun(id, RunStatus::FAILED, error);
  }
}

void Scheduler::EndRun(const std::string& id, RunStatus::State state, const std::string& error) {
  RunStatus status = Status(id);
  status.set_state(state);
  status.set_error(error);
  status.clear_running();
  status.clear_seconds_left();
  for (proto::StageStatus& stage : *status.mutable_stages()) {
    std::ranges::replace(*stage.mutable_jobs(), 'r', 'w');
  }
  const proto::Plan& plan = active_.at(id).graph.plan();
  // Those of results that earlier runs made.
  std::set<std::string> seen(status.notes().begin(), status.notes().end());
  for (const proto::Job& job : plan.jobs()) {
    const proto::ResultRecord* record = jobs_.Result(job.key());
    if (record == nullptr) continue;
    for (const std::string& note : record->result().notes()) {
      if (seen.insert(note).second) status.add_notes(note);
    }
  }
  for (const proto::PlannedOutput& planned : plan.outputs()) {
    if (state != RunStatus::DONE) break;
    proto::FinishedOutput& output = *status.add_outputs();
    output.set_name(planned.name());
    output.set_format(planned.format());
    *output.mutable_files() = jobs_.Result(planned.assemble_key())->result().files();
    if (const proto::ResultRecord* score = jobs_.Result(planned.score_key())) {
      *output.mutable_scores() = score->result().metrics();
    }
  }
  *runs_.at(id).mutable_status() = status;
  active_.erase(id);
  jobs_.batch()["plan/" + id] = std::nullopt;
  const char* word = state == RunStatus::DONE     ? "done"
                     : state == RunStatus::FAILED ? "failed"
                                                  : "cancelled";
  Note(id, error.empty() ? word : std::format("{}: {}", word, error));
}

void Scheduler::Settle() {
  for (auto& [id, run] : active_) UpdateGraph(run);
  for (const auto& [id, run] : active_) {
    for (const proto::Job& job : run.graph.plan().jobs()) {
      const auto wants = [&](const auto& other) { return other.second.graph.Wants(job.key()); };
      if (job.transient() && std::ranges::none_of(active_, wants)) jobs_.DropResult(job.key());
    }
  }
  for (const std::string& id : Keys(active_)) {
    if (active_.at(id).graph.pending().empty()) EndRun(id, RunStatus::DONE, "");
  }
  for (const std::string& key : Keys(leases_)) {
    const proto::Job* job = FindPending(key);
    const auto exists = [&](const auto& input) { return jobs_.Result(input.second) != nullptr; };
    if (job == nullptr || !std::ranges::all_of(job->inputs(), exists)) EndLease(key);
  }
  jobs_.Commit();
}

const proto::Job* Scheduler::FindPending(const std::string& key) const {
  for (const auto& [id, run] : active_) {
    if (const proto::Job* job = run.graph.FindPending(key)) return job;
  }
  return nullptr;
}

void Scheduler::Note(const std::string& id, const std::string& line) {
  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  proto::RunRecord& record = runs_.at(id);
  jobs_.batch()["log/" + id + "/" + LineNumber(record.log_lines())] =
      std::format("{:%FT%TZ} {}", now, line);
  record.set_log_lines(record.log_lines() + 1);
  jobs_.batch()["run/" + id] = record.SerializeAsString();
}

void Scheduler::NoteJob(const std::string& key, const std::string& text) {
  for (const auto& [id, run] : active_) {
    if (const proto::Job* job = run.graph.FindPending(key)) Note(id, job->label() + ": " + text);
  }
}

}  // namespace quarry
