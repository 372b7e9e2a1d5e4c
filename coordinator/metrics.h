#pragma once

#include <memory>
#include <string>

#include "coordinator/access.h"
#include "coordinator/desk.h"

namespace quarry {

// Serves /metrics for Prometheus, to the monitor and the operator, until it is destroyed. It uses
// the certificate in `secrets` unless the address is loopback.
class MetricsServer {
 public:
  MetricsServer(const std::string& address, const fs::path& secrets, const Access& access,
                Desk& desk);
  ~MetricsServer();

  // With the port that it took.
  const std::string& address() const { return address_; }

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
  std::string address_;
};

}  // namespace quarry
