#include "coordinator/coordinator.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "coordinator/plan/planner.h"
#include "coordinator/service.h"
#include "rpc/transport.h"
#include "store/scratch.h"

namespace quarry {

namespace {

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

}  // namespace

struct Coordinator::Parts {
  Parts(const Home& home, const SchedulerOptions& options)
      : ledger(OpenRocksLedger(home.ledger())),
        store(home.store()),
        scheduler(*ledger, store, NowSeconds, options),
        service(scheduler, store, home.root(), home.MakeToken()) {}

  std::unique_ptr<Ledger> ledger;
  BlobStore store;
  Scheduler scheduler;
  Service service;
  std::unique_ptr<grpc::Server> server;
  std::string address;
  std::jthread timer;
};

Coordinator::Coordinator(const Home& home, const std::string& address,
                         const SchedulerOptions& options) {
  PrepareTransport(address);
  parts_ = std::make_unique<Parts>(home, options);
  ReplanOutdatedRuns(parts_->scheduler, home.root());
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.RegisterService(&parts_->service);
  parts_->server = builder.BuildAndStart();
  if (!parts_->server) {
    throw InputError("cannot listen on {}; is it in use? Choose another with --listen", address);
  }
  parts_->address = IsUnixSocket(address)
                        ? address
                        : std::format("{}:{}", address.substr(0, address.rfind(':')), port);
  if (!options.attached) home.Announce(parts_->address);

  parts_->timer = std::jthread([&service = parts_->service](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any alarm;
    while (!alarm.wait_for(lock, stop, std::chrono::milliseconds(250),
                           [&] { return stop.stop_requested(); })) {
      service.Change([](Scheduler& scheduler) { scheduler.ExpireLeases(); });
    }
  });
}

Coordinator::~Coordinator() {
  parts_->service.Stop();
  parts_->server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(100));
  try {
    SweepScratch(parts_->store.scratch_root());
  } catch (const std::system_error&) {
    return;  // The next job sweeps too.
  }
}

const std::string& Coordinator::address() const { return parts_->address; }

void Coordinator::LoseWorker(const std::string& worker) {
  parts_->service.Change([&](Scheduler& scheduler) { scheduler.LoseWorker(worker); });
}

}  // namespace quarry
