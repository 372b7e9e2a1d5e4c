#include "coordinator/metrics.h"

#define CPPHTTPLIB_OPENSSL_SUPPORT
#include <httplib.h>

#include "base/error.h"
#include "rpc/secrets.h"
#include "rpc/transport.h"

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

struct MetricsServer::Parts {
  std::unique_ptr<httplib::Server> server;
  std::jthread thread;
};

MetricsServer::MetricsServer(const std::string& address, const fs::path& secrets,
                             const Access& access, Desk& desk)
    : parts_(std::make_unique<Parts>()) {
  parts_->server = IsLocal(address)
                       ? std::make_unique<httplib::Server>()
                       : std::make_unique<httplib::SSLServer>((secrets / kCertificateFile).c_str(),
                                                              (secrets / kKeyFile).c_str());
  httplib::Server& server = *parts_->server;
  if (!server.is_valid())
    throw InputError(
        "--metrics {} needs TLS, but {} has no certificate; `quarry certify` writes one", address,
        secrets.string());
  server.set_payload_max_length(1024);
  server.set_keep_alive_max_count(1);
  // Without SO_REUSEPORT, which would let two coordinators share a port.
  server.set_socket_options([](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  });
  server.Get("/metrics", [&](const httplib::Request& request, httplib::Response& response) {
    const std::optional<Role> role = access.RoleOf(request.get_header_value("Authorization"));
    if (role != Role::kMonitor && role != Role::kOperator) {
      response.status = role ? httplib::Forbidden_403 : httplib::Unauthorized_401;
      return;
    }
    Census census;
    desk.Call([&](Scheduler& scheduler) { census = scheduler.Count(); });
    response.set_content(Exposition(census), "text/plain; version=0.0.4");
  });
  const std::string named = address.substr(0, address.rfind(':'));
  const std::string host = named.starts_with('[') ? named.substr(1, named.size() - 2) : named;
  int port = IsUnixSocket(address) ? -1 : std::stoi(address.substr(named.size() + 1));
  port = port == 0                                     ? server.bind_to_any_port(host)
         : port > 0 && server.bind_to_port(host, port) ? port
                                                       : -1;
  if (port < 0)
    throw InputError("cannot listen on {}; is it in use? Choose another with --metrics", address);
  address_ = std::format("{}:{}", named, port);
  parts_->thread = std::jthread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
}

MetricsServer::~MetricsServer() { parts_->server->stop(); }

}  // namespace quarry
