// How runs begin and end.

#include <algorithm>
#include <chrono>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "coordinator/gate.h"
#include "coordinator/scheduler.h"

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

std::string NewRunId() {
  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  return std::format("{:%Y%m%d-%H%M%S}-{}", now, RandomHex(3));
}

Scheduler::Scheduler(Ledger& ledger, const Store& store, Clock clock, SchedulerOptions options)
    : ledger_(ledger),
      store_(store),
      clock_(std::move(clock)),
      options_(std::move(options)),
      jobs_(ledger, store, [this](const std::string& key) {
        const JobState state = jobs_.State(key);
        for (auto& [id, run] : active_) run.graph.Update(key, state);
      }) {
  Load();
  Settle();
}

void Scheduler::Load() {
  ledger_.Scan("token", "",
               [&](auto&, const std::string& value) { last_token_ = std::stoull(value); });
  ledger_.Scan("run/", "", [&](const std::string& id, const std::string& value) {
    runs_[id] = ParseRecord<proto::RunRecord>(value);
    if (runs_[id].status().sending_log()) unsent_logs_.insert(id);
  });
  // Their workers may have lived on, so each gets a full term.
  const double now = clock_();
  for (const auto& [key, attempts] : jobs_.attempts()) {
    if (attempts.token() == 0) continue;
    leases_[key] = {attempts.token(), attempts.worker(), now, now, now};
    roster_.Hear({attempts.worker(), attempts.worker_memory()}, now).job = key;
  }
  ledger_.Scan("plan/", "", [&](const std::string& id, const std::string& value) {
    auto plan = ParseRecord<proto::Plan>(value);
    if (options_.attached && !runs_.at(id).attached()) {
      for (const proto::Job& job : plan.jobs()) dormant_.insert(job.key());
    } else {
      Activate(id, std::move(plan));
    }
  });
  for (const std::string& id : Keys(active_)) {
    if (runs_.at(id).attached()) EndRun(id, RunStatus::CANCELLED, "its process was killed");
  }
  // These stay on record, for the coordinator that their workers wait for.
  std::erase_if(leases_, [&](const auto& lease) { return dormant_.contains(lease.first); });
  Release({.running_jobs = Keys(leases_)});
  if (options_.attached) roster_ = {};
}

void Scheduler::Commit() {
  for (const std::string& id : std::exchange(changed_runs_, {})) {
    jobs_.batch()["run/" + id] = runs_.at(id).SerializeAsString();
  }
  jobs_.Commit();
}

proto::RunRecord& Scheduler::Change(const std::string& id) {
  changed_runs_.insert(id);
  return runs_[id];
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): try_emplace moves it.
uint64_t Scheduler::Activate(const std::string& id, proto::Plan plan) {
  RunGraph& graph = active_.try_emplace(id, std::move(plan), jobs_).first->second.graph;
  const uint64_t needed = EstimateDisk(graph.plan(), graph.PendingJobs());
  graph.set_spare_bytes(std::max(needed, std::min(store_.FreeBytes(), options_.store_limit)) -
                        needed);
  return needed;
}

void Scheduler::Deactivate(const std::string& id) {
  auto node = active_.extract(id);
  RunGraph& graph = node.mapped().graph;
  Release(graph.TakeLeftovers());
  graph.Abandon();
  // The activations that it was about to use stay, for when it is resumed.
  Release({.running_jobs = graph.TakeLeftovers().running_jobs});
}

std::optional<std::string> Scheduler::Admit(const std::string& id, proto::Plan plan) {
  for (const proto::Job& job : plan.jobs()) {
    const proto::ResultRecord* earlier = jobs_.Result(job.key());
    if (job.uncached() || (earlier != nullptr && earlier->result().provisional()))
      jobs_.DropResult(job.key());
    jobs_.Revalidate(job.key());
    jobs_.MarkUsed(job.key(), last_token_ + 1);
    if (!jobs_.attempts().contains(job.key())) continue;
    proto::AttemptRecord attempts = jobs_.Attempts(job.key());
    if (!leases_.contains(job.key())) attempts.clear_token();
    attempts.clear_failures();
    attempts.clear_losses();
    attempts.clear_history();
    attempts.clear_failed_on();
    attempts.clear_parked();
    if (!attempts.has_saved_state()) attempts.clear_frugal();
    attempts.clear_too_little_memory();
    attempts.clear_outgrown();
    jobs_.SetAttempts(job.key(), attempts);
  }
  const uint64_t needed = Activate(id, std::move(plan));
  if (needed <= options_.store_limit) Evict(options_.store_limit - needed);
  if (needed <= Room()) return std::nullopt;
  return std::format("the run needs {} in {}, but {} is free; {}", FormatBytes(needed),
                     store_.location(), FormatBytes(Room()),
                     Room() < store_.FreeBytes()
                         ? "raise --store-limit"
                         : "make room, as with `quarry gc --keep 0`, or set QUARRY_HOME");
}

void Scheduler::Announce(const std::string& id) {
  const RunGraph& graph = active_.at(id).graph;
  RunStatus& status = *Change(id).mutable_status();
  jobs_.batch()["plan/" + id] = graph.plan().SerializeAsString();
  Note(id, std::format("{}: {} of {} jobs to do", status.model(), graph.Unfinished().size(),
                       status.total_jobs()));
  // A guess's notes may not hold.
  if (graph.awaits()) return;
  for (const std::string& note : graph.plan().notes()) {
    status.add_notes(note);
    Note(id, "note: " + note);
  }
}

void Scheduler::Start(const std::string& id, proto::Plan given, const proto::Urgency& urgency) {
  if (active_.contains(id)) return;
  if (options_.attached) RequireOwnStore(given);
  if (const auto error = Admit(id, std::move(given))) {
    Deactivate(id);
    Settle();
    throw InputError("{}", *error);
  }
  const proto::Plan& plan = active_.at(id).graph.plan();
  proto::RunRecord& record = Change(id);
  *record.mutable_recipe() = plan.recipe();
  *record.mutable_urgency() = urgency;
  record.set_attached(options_.attached);
  RunStatus& status = *record.mutable_status() = {};
  unsent_logs_.erase(id);
  status.set_id(id);
  status.set_model(plan.recipe().model());
  status.set_total_jobs(plan.jobs_size());
  Announce(id);
  Settle();
}

std::vector<std::string> Scheduler::RunsToExtend() const {
  std::vector<std::string> ids;
  for (const auto& [id, run] : active_) {
    if (run.graph.awaits() && run.graph.pending().empty()) ids.push_back(id);
  }
  return ids;
}

void Scheduler::Extend(const std::string& id, proto::Plan plan) {
  try {
    if (options_.attached) RequireOwnStore(plan);
  } catch (const InputError& error) {
    return Fail(id, error.what(), /*invalid_input=*/true);
  }
  // The jobs that led up to this plan still count.
  const RunGraph& old = active_.at(id).graph;
  std::set<std::string> keys;
  for (int i = 0; i < old.first_guess(); ++i) keys.insert(old.plan().jobs(i).key());
  for (const proto::Job& job : plan.jobs()) keys.insert(job.key());
  RunStatus& status = *Change(id).mutable_status();
  status.set_total_jobs(status.total_jobs() - old.plan().jobs_size() + keys.size());
  Deactivate(id);
  if (const auto error = Admit(id, std::move(plan)))
    return Fail(id, *error, /*invalid_input=*/true);
  Announce(id);
  Settle();
}

void Scheduler::Fail(const std::string& id, const std::string& error, bool invalid_input) {
  Change(id).mutable_status()->set_invalid_input(invalid_input);
  EndRun(id, RunStatus::FAILED, error);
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
  Start(id, plan, proto::Urgency(runs_.at(id).urgency()));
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

const proto::JobResult* Scheduler::FindResult(const std::string& key) const {
  const proto::ResultRecord* record = jobs_.Result(key);
  return record == nullptr ? nullptr : &record->result();
}

void Scheduler::LogSent(const std::string& id, const std::string& outcome) {
  if (unsent_logs_.erase(id) == 0) return;
  Change(id).mutable_status()->clear_sending_log();
  Note(id, "note: " + outcome);
}

const proto::Job* Scheduler::FindPending(const std::string& key) const {
  // Runs that share a job each name their own copies of its sources, which may be unfetched.
  const auto is_done = [&](const std::string& other) { return jobs_.Result(other) != nullptr; };
  const proto::Job* found = nullptr;
  for (const auto& [id, run] : active_) {
    const proto::Job* job = run.graph.FindPending(key);
    if (job == nullptr) continue;
    if (std::ranges::all_of(job->after(), is_done)) return job;
    if (found == nullptr) found = job;
  }
  return found;
}

void Scheduler::FailRuns(const std::string& key, const std::string& error) {
  std::vector<std::string> ids = Keys(active_);
  std::erase_if(
      ids, [&](const std::string& id) { return active_.at(id).graph.FindPending(key) == nullptr; });
  for (const std::string& id : ids) {
    Change(id).mutable_status()->set_invalid_input(true);
    EndRun(id, RunStatus::FAILED, error);
  }
}

void Scheduler::ListOutputs(const proto::Plan& plan, RunStatus& status) const {
  if (!plan.awaited_keys().empty()) return;
  const auto is_made = [&](const std::string& key) {
    return key.empty() || FindResult(key) != nullptr;
  };
  const auto is_scored = [&](const proto::PlannedOutput& output) {
    return is_made(output.assemble_key()) && is_made(output.score_key());
  };
  const bool are_all_made =
      is_made(plan.passage_key()) && std::ranges::all_of(plan.outputs(), is_scored);
  for (const proto::PlannedOutput& planned : plan.outputs()) {
    const proto::JobResult* commit = FindResult(planned.publish_key());
    const std::string url = commit == nullptr ? "" : commit->url();
    if (!are_all_made) {
      if (!url.empty())
        status.add_notes(std::format("output '{}' is published at {}", planned.name(), url));
      continue;
    }
    proto::FinishedOutput& output = *status.add_outputs() = JudgeOutput(
        *FindResult(planned.assemble_key()),
        {FindResult(planned.score_key()), FindResult(plan.passage_key())}, planned.gate());
    output.set_name(planned.name());
    output.set_format(planned.format());
    output.set_published(url);
    if (planned.has_budget()) *output.mutable_budget() = planned.budget();
  }
}

void Scheduler::EndRun(const std::string& id, RunStatus::State state, std::string error) {
  RunStatus status = Status(id);
  status.clear_running();
  status.clear_waiting();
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
  ListOutputs(plan, status);
  if (state == RunStatus::DONE) error = GateFailures(status);
  if (state == RunStatus::DONE && !error.empty()) state = RunStatus::FAILED;
  status.set_state(state);
  status.set_error(error);
  status.set_sending_log(state == RunStatus::FAILED && plan.recipe().publish().has_failed_logs());
  if (status.sending_log()) unsent_logs_.insert(id);
  *Change(id).mutable_status() = status;
  KeepTrace(id);
  Deactivate(id);
  jobs_.batch()["plan/" + id] = std::nullopt;
  const char* word = state == RunStatus::DONE     ? "done"
                     : state == RunStatus::FAILED ? "failed"
                                                  : "cancelled";
  Note(id, error.empty() ? word : std::format("{}: {}", word, error));
}

void Scheduler::Release(const RunGraph::Leftovers& leftovers) {
  for (const std::string& key : leftovers.transient_results) {
    const auto wants = [&](const auto& run) { return run.second.graph.Wants(key); };
    if (std::ranges::none_of(active_, wants)) jobs_.DropResult(key);
  }
  for (const std::string& key : leftovers.running_jobs) {
    const proto::Job* job = FindPending(key);
    const auto exists = [&](const auto& input) { return jobs_.Result(input.second) != nullptr; };
    if (job == nullptr || !std::ranges::all_of(job->inputs(), exists)) EndLease(key);
  }
}

void Scheduler::Settle() {
  for (auto& [id, run] : active_) Release(run.graph.TakeLeftovers());
  for (auto next = active_.begin(); next != active_.end();) {
    const std::string id = next->first;
    const RunGraph& graph = (next++)->second.graph;
    if (graph.pending().empty()) {
      if (!graph.awaits()) EndRun(id, RunStatus::DONE, "");
    } else if (graph.IsStuck(roster_.size())) {
      const size_t others = graph.parked().size() - 1;
      const std::string& key = graph.plan().jobs(*graph.parked().begin()).key();
      EndRun(id, RunStatus::FAILED,
             jobs_.Attempts(key).parked() +
                 (others == 0 ? "" : std::format("; {} more are parked", others)));
    }
  }
}

std::vector<std::string> Scheduler::Log(const std::string& id, uint64_t from) {
  Commit();
  std::vector<std::string> lines;
  ledger_.Scan("log/" + id + "/", LineNumber(from),
               [&](auto&, const std::string& line) { lines.push_back(line); });
  return lines;
}

void Scheduler::Note(const std::string& id, const std::string& line) {
  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  proto::RunRecord& record = Change(id);
  jobs_.batch()["log/" + id + "/" + LineNumber(record.log_lines())] =
      std::format("{:%FT%TZ} {}", now, line);
  record.set_log_lines(record.log_lines() + 1);
  if (options_.on_note) options_.on_note(id, line);
}

void Scheduler::NoteJob(const std::string& key, const std::string& text) {
  for (const auto& [id, run] : active_) {
    if (const proto::Job* job = run.graph.FindPending(key)) Note(id, job->label() + ": " + text);
  }
}

void Scheduler::NameWorker(const std::string& key, const std::string& worker) {
  for (const auto& [id, run] : active_) {
    if (run.graph.FindPending(key) != nullptr &&
        std::ranges::count(runs_.at(id).named_workers(), worker) == 0) {
      Change(id).add_named_workers(worker);
    }
  }
}

}  // namespace quarry
