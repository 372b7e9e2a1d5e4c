#include "coordinator/coordinator.h"

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <iostream>
#include <thread>

#include "base/clock.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "coordinator/collect.h"
#include "coordinator/errands.h"
#include "coordinator/metrics.h"
#include "coordinator/pages/dashboard.h"
#include "coordinator/plan/planner.h"
#include "coordinator/replanner.h"
#include "coordinator/service.h"
#include "recipe/recipe.h"
#include "rpc/secrets.h"
#include "rpc/transport.h"
#include "store/s3_store.h"

namespace quarry {

namespace {

constexpr int kFetchers = 3;
constexpr int kPublishers = 2;
constexpr int kMessageBytes = 4 << 20;

// No worker of this version could finish the plans of another.
void ReplanOutdatedRuns(Scheduler& scheduler, const fs::path& home) {
  for (const std::string& id : scheduler.RunIds()) {
    const proto::Plan* plan = scheduler.FindPlan(id);
    try {
      if (plan != nullptr && !IsCurrent(*plan))
        scheduler.Replace(id, MakePlan(plan->recipe(), home));
    } catch (const LedgerError&) {
      throw;
    } catch (const std::exception& error) {
      scheduler.Cancel(
          id, std::format("another version of Quarry planned it; resume it once this is mended: {}",
                          error.what()));
    }
  }
}

// Each ledger has a part of its own there, so that collection cannot take another's blobs.
std::unique_ptr<Store> OpenStore(const Home& home, std::string location, Ledger& ledger) {
  if (location.empty()) return std::make_unique<BlobStore>(home.store());
  std::string id;
  ledger.Scan("id", "", [&](const std::string&, const std::string& value) { id = value; });
  if (id.empty()) ledger.Commit({{"id", id = RandomHex(8)}});
  if (!location.ends_with('/')) location += '/';
  if (!IsS3(location)) return std::make_unique<BlobStore>(ExpandHome(location + id));
  auto store = std::make_unique<S3Store>(location + id);
  store->Check();
  return store;
}

std::shared_ptr<grpc::ServerCredentials> Transport(const CoordinatorOptions& options) {
  if (IsLocal(options.listen)) return grpc::InsecureServerCredentials();
  if (!fs::exists(options.secrets / kCertificateFile)) {
    throw InputError(
        "{} is not a loopback address, and so needs TLS; run `quarry certify HOST` first, or name "
        "its folder with --secrets",
        options.listen);
  }
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back(
      {ReadSecret(options.secrets / kKeyFile), ReadSecret(options.secrets / kCertificateFile)});
  return grpc::SslServerCredentials(tls);
}

void CollectHourly(const std::stop_token& stop, Desk& desk, const Store& store, Uploads& uploads) {
  proto::CollectRequest request;
  request.set_grace_seconds(kGraceSeconds);
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any alarm;
  while (
      !alarm.wait_for(lock, stop, std::chrono::hours(1), [&] { return stop.stop_requested(); })) {
    try {
      Collect(request, desk, store, uploads);
    } catch (const std::exception& error) {
      std::cerr << std::format("quarry: nothing was collected this hour: {}\n", error.what());
    }
  }
}

}  // namespace

// In the order in which they may use each other.
struct Coordinator::Parts {
  Parts(const Home& home, const CoordinatorOptions& options)
      : access(home.MakeToken(), options.secrets, options.roots),
        ledger(OpenRocksLedger(home.ledger())),
        store(OpenStore(home, options.store, *ledger)),
        uploads(home.uploads()),
        receiver(options.store.empty() && !options.scheduler.attached
                     ? std::make_unique<Receiver>(dynamic_cast<const BlobStore&>(*store))
                     : nullptr),
        scheduler(*ledger, *store, NowSeconds, options.scheduler),
        desk(scheduler, NowSeconds),
        publisher(
            desk, *store, home,
            (options.secrets.empty() ? home.secrets() : options.secrets) / kHubCredentialsFile),
        watcher(desk, publisher, home),
        service({desk, access, *store, receiver.get(), uploads, publisher, watcher,
                 options.scheduler.attached, home.root(),
                 std::min(3.0, options.scheduler.lease_seconds / 3)}) {}
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;

  // Once the desk is closed, nothing waits for it.
  ~Parts() {
    clerk = {};
    for (std::jthread& helper : helpers) helper.request_stop();
    if (server) server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(100));
  }

  Access access;
  std::unique_ptr<Ledger> ledger;
  std::unique_ptr<Store> store;
  Uploads uploads;
  std::unique_ptr<Receiver> receiver;
  Scheduler scheduler;
  Desk desk;
  Publisher publisher;
  Watcher watcher;
  Service service;
  std::unique_ptr<grpc::Server> server;
  std::string address;
  std::optional<HttpServer> metrics;
  std::optional<HttpServer> dashboard;
  std::vector<std::jthread> helpers;
  std::jthread clerk;
};

Coordinator::Coordinator(const Home& home, const CoordinatorOptions& options) {
  SilenceGrpc();
  const std::string& address = options.listen;
  const auto credentials = Transport(options);
  parts_ = std::make_unique<Parts>(home, options);
  Parts& p = *parts_;
  if (!options.scheduler.attached)
    p.scheduler.Put("store", options.store.empty() ? std::nullopt : std::optional(options.store));
  ReplanOutdatedRuns(p.scheduler, home.root());
  p.scheduler.Commit();
  p.clerk = std::jthread(std::bind_front(&Desk::Serve, &p.desk));

  // The Hub may be away just now, and each pass checks the token anyway.
  for (const fs::path& file : options.watches)
    p.watcher.Add(LoadWatch(file, {}), /*asks_hub=*/false);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(address, credentials, &port);
  // Processes of the same home need no certificate.
  const std::string nearby = IsLocal(address) ? "" : "unix-abstract:quarry-" + RandomHex(16);
  if (!nearby.empty()) builder.AddListeningPort(nearby, grpc::InsecureServerCredentials());
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(kMessageBytes);
  builder.RegisterService(&p.service);
  p.server = builder.BuildAndStart();
  if (!p.server)
    throw InputError("cannot listen on {}; is it in use? Choose another with --listen", address);
  p.address = IsUnixSocket(address)
                  ? address
                  : std::format("{}:{}", address.substr(0, address.rfind(':')), port);
  if (!options.metrics.empty())
    p.metrics.emplace(options.metrics, options.secrets, p.access, MetricsSite(p.desk));
  if (!options.dashboard.empty()) {
    p.dashboard.emplace(options.dashboard, options.secrets, p.access,
                        DashboardSite(p.desk, p.watcher));
  }
  if (!options.scheduler.attached) home.Announce(nearby.empty() ? p.address : nearby);

  for (int i = 1; i <= kFetchers; ++i)
    p.helpers.emplace_back(RunErrands, std::ref(p.desk), FetchErrands(),
                           std::format("coordinator:{}", i));
  for (int i = 1; i <= kPublishers; ++i)
    p.helpers.emplace_back(RunErrands, std::ref(p.desk), p.publisher.errands(),
                           std::format("publisher:{}", i));
  p.helpers.emplace_back(ExtendRuns, std::ref(p.desk), home.root());
  p.helpers.emplace_back(std::bind_front(&Publisher::SendLogs, &p.publisher));
  if (!options.scheduler.attached)
    p.helpers.emplace_back(std::bind_front(&Watcher::Serve, &p.watcher));
  p.helpers.emplace_back(CollectHourly, std::ref(p.desk), std::cref(*p.store), std::ref(p.uploads));
}

Coordinator::~Coordinator() {
  const auto* folder = dynamic_cast<const BlobStore*>(parts_->store.get());
  try {
    if (folder != nullptr) SweepScratch(folder->scratch_root());
  } catch (const std::system_error&) {
    return;  // The next job sweeps too.
  }
}

const std::string& Coordinator::address() const { return parts_->address; }

std::string Coordinator::metrics_address() const {
  return parts_->metrics ? parts_->metrics->address() : "";
}

std::string Coordinator::dashboard_url() const {
  return parts_->dashboard ? parts_->dashboard->url() : "";
}

void Coordinator::Call(const std::function<void(Scheduler&)>& use) { parts_->desk.Call(use); }

}  // namespace quarry
