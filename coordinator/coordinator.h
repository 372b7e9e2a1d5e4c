#pragma once

#include <memory>
#include <string>
#include <vector>

#include "coordinator/scheduler.h"
#include "rpc/home.h"

namespace quarry {

// For blobs that nothing refers to; see CollectRequest.
inline constexpr double kGraceSeconds = 3600;

struct CoordinatorOptions {
  // HOST:PORT, where port 0 takes a free one, or a Unix socket. Any but a local one has TLS.
  std::string listen;
  // The same for metrics, and for the dashboard. Empty: it is not served.
  std::string metrics;
  std::string dashboard;
  // See rpc/secrets.h. Without them there is only the operator's token, and no TLS.
  fs::path secrets;
  // A folder or s3://BUCKET/PREFIX that workers reach themselves. Empty: the home's store, which is
  // streamed to them unless they belong to a `quarry run`.
  std::string store;
  // What submitters' recipes may name.
  std::vector<fs::path> roots;
  // Files of watches to add.
  std::vector<fs::path> watches;
  SchedulerOptions scheduler;
};

// A serving coordinator: ledger, store, scheduler and gRPC server, until it is destroyed.
class Coordinator {
 public:
  // The caller holds the home's lock.
  Coordinator(const Home& home, const CoordinatorOptions& options);
  ~Coordinator();

  // With the ports that they took.
  const std::string& address() const;
  std::string metrics_address() const;
  std::string dashboard_url() const;

  // Returns once what `use` has changed is durable.
  void Call(const std::function<void(Scheduler&)>& use);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace quarry
