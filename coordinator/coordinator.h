#pragma once

#include <memory>
#include <string>

#include "coordinator/scheduler.h"
#include "rpc/home.h"

namespace quarry {

// A serving coordinator: ledger, store, scheduler and gRPC server, until it is destroyed.
class Coordinator {
 public:
  // The caller holds the home's lock. `address` is a loopback HOST:PORT, where port 0 takes a free
  // one, or a Unix socket.
  Coordinator(const Home& home, const std::string& address, const SchedulerOptions& options);
  ~Coordinator();

  const std::string& address() const;

  // For a worker that is known to be dead, so that its job need not wait out the lease.
  void LoseWorker(const std::string& worker);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace quarry
