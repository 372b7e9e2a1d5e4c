// What is kept of a run's jobs for its pages.

#include <chrono>
#include <format>

#include "coordinator/scheduler.h"

namespace quarry {

proto::Span Scheduler::SpanOf(const proto::Job& job, const Lease& lease,
                              proto::Span::End end) const {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  proto::Span span;
  span.set_label(job.label());
  span.set_stage(job.stage());
  span.set_worker(lease.worker);
  span.set_seconds(clock_() - lease.start);
  span.set_start(now.count() - span.seconds());
  span.set_end(lease.failure.empty() ? end : proto::Span::FAILED);
  span.set_failure(lease.failure);
  return span;
}

void Scheduler::KeepSpan(const std::string& id, const proto::Job& job, const Lease& lease,
                         proto::Span::End end) {
  jobs_.batch()[std::format("span/{}/{:020}", id, lease.token)] =
      SpanOf(job, lease, end).SerializeAsString();
}

proto::Trace Scheduler::TraceJobs(const RunGraph& graph) const {
  using proto::TracedJob;
  proto::Trace trace;
  std::set<std::string_view> weights;
  for (const proto::Job& job : graph.plan().jobs()) {
    TracedJob& traced = *trace.add_jobs();
    traced.set_label(job.label());
    traced.set_stage(job.stage());
    if (const proto::JobResult* result = FindResult(job.key()))
      *traced.mutable_metrics() = result->metrics();
    for (const proto::SourceFile& file : job.sources()) {
      if (file.name().ends_with(".safetensors") && weights.insert(file.digest()).second)
        trace.set_source_bytes(trace.source_bytes() + file.size());
    }
  }
  for (const int index : graph.Unfinished())
    trace.mutable_jobs(index)->set_state(TracedJob::WAITING);
  for (const int index : graph.parked()) trace.mutable_jobs(index)->set_state(TracedJob::PARKED);
  return trace;
}

void Scheduler::KeepTrace(const std::string& id) {
  const RunGraph& graph = active_.at(id).graph;
  jobs_.batch()["trace/" + id] = TraceJobs(graph).SerializeAsString();
  for (const int index : graph.running()) {
    const proto::Job& job = graph.plan().jobs(index);
    KeepSpan(id, job, leases_.at(job.key()), proto::Span::STOPPED);
  }
}

proto::Trace Scheduler::Trace(const std::string& id) {
  GetRun(id);
  proto::Trace trace;
  const auto run = active_.find(id);
  if (run != active_.end()) {
    trace = TraceJobs(run->second.graph);
  } else {
    Scan("trace/" + id, [&](const std::string& rest, const std::string& value) {
      if (rest.empty()) trace = ParseRecord<proto::Trace>(value);
    });
  }
  Scan("span/" + id + "/", [&](const std::string&, const std::string& value) {
    *trace.add_spans() = ParseRecord<proto::Span>(value);
  });
  if (run == active_.end()) return trace;
  for (const int index : run->second.graph.running()) {
    const proto::Job& job = run->second.graph.plan().jobs(index);
    trace.mutable_jobs(index)->set_state(proto::TracedJob::RUNNING);
    *trace.add_spans() = SpanOf(job, leases_.at(job.key()), proto::Span::RUNNING);
  }
  return trace;
}

}  // namespace quarry
