#include "coordinator/metrics.h"

#include <format>

namespace quarry {
namespace {

std::string Exposition(const Census& census) {
  std::string text;
  const auto declare = [&](std::string_view name, const char* help) {
    text += std::format("# HELP quarry_{0} {1}\n# TYPE quarry_{0} {2}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge");
  };
  const auto single = [&](const char* name, const char* help, uint64_t value) {
    declare(name, help);
    text += std::format("quarry_{} {}\n", name, value);
  };
  const auto by_device = [&](std::string_view start, const std::array<uint64_t, 2>& values) {
    text += std::format("quarry_{0}device=\"cpu\"}} {1}\nquarry_{0}device=\"gpu\"}} {2}\n", start,
                        values[0], values[1]);
  };
  declare("jobs", "Unfinished jobs, by the device that suits them.");
  by_device(R"(jobs{state="waiting",)", census.waiting);
  by_device(R"(jobs{state="ready",)", census.ready);
  by_device(R"(jobs{state="running",)", census.running);
  by_device(R"(jobs{state="parked",)", census.parked);
  declare("workers", "Workers that have been heard from within a lease.");
  by_device("workers{", census.workers);
  single("runs", "Running runs.", census.runs);
  single("store_bytes", "Bytes of results and saved states.", census.store_bytes);
  single("jobs_completed_total", "Accepted results.", census.completed);
  single("attempts_failed_total", "Attempts that failed, crashed, stalled or lost their worker.",
         census.failed);
  return text;
}

}  // namespace

Site MetricsSite(Desk& desk) {
  Site site{.option = "--metrics", .reader = Role::kMonitor};
  site.pages["/metrics"] = [&desk](const Site::Query&) {
    Census census;
    desk.Call([&](Scheduler& scheduler) { census = scheduler.Count(); });
    return Site::Reply{"text/plain; version=0.0.4", Exposition(census)};
  };
  return site;
}

}  // namespace quarry
