// The commands that run and look after a cluster.

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/interrupt.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/session.h"
#include "cli/worker_pool.h"
#include "coordinator/backup.h"
#include "rpc/secrets.h"
#include "stages/abilities.h"
#include "worker/memory.h"
#include "worker/worker.h"

namespace quarry {
namespace {

void PrintEvent(const char* key, const std::string& subject, const std::string& message) {
  const auto now = std::chrono::floor<std::chrono::milliseconds>(std::chrono::system_clock::now());
  const nlohmann::ordered_json event = {
      {"time", std::format("{:%FT%TZ}", now)}, {key, subject}, {"message", message}};
  std::cout << event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n'
            << std::flush;
}

}  // namespace

int CoordinatorCommand(const Arguments& arguments) {
  CatchInterrupts();
  const Home home;
  const File lock = LockHome(home, /*queues=*/false);
  CoordinatorOptions options = arguments.serving;
  if (options.secrets.empty()) options.secrets = home.secrets();
  if (arguments.json) options.scheduler.on_note = std::bind_front(PrintEvent, "run");
  const Coordinator coordinator(home, options);
  if (!options.metrics.empty())
    std::cerr << "quarry: metrics at " + coordinator.metrics_address() + '\n';
  AnnounceDashboard(coordinator, home);
  std::cerr << "quarry: coordinator listening on " + coordinator.address() + '\n';
  while (Sleep(std::chrono::seconds(1))) {
  }
  return 0;
}

int WorkerCommand(const Arguments& arguments) {
  CatchInterrupts();
  const Home home;
  Client client(home, arguments.coordinator);
  const bool limited = arguments.memory_bytes > 0;
  WorkerOptions options{.name = arguments.name.empty() ? NewWorkerName() : arguments.name,
                        .device = arguments.device,
                        .threads = ThreadsPerWorker(arguments),
                        .save_seconds = arguments.save_seconds,
                        .memory_bytes = limited ? arguments.memory_bytes : MachineMemory(),
                        .limit_memory = limited,
                        .abilities = WorkerAbilities(),
                        .cache = arguments.cache.empty() ? home.cache() : arguments.cache,
                        .cache_limit = arguments.cache_limit,
                        .drain_seconds = arguments.drain_seconds,
                        .idle_seconds = arguments.idle_seconds};
  if (arguments.json) options.on_note = std::bind_front(PrintEvent, "worker", options.name);
  RunWorker(client, options);
  return 0;
}

int CertifyCommand(const Arguments& arguments) {
  const fs::path folder = arguments.out.empty() ? Home().secrets() : arguments.out;
  MakeSecrets(folder, arguments.hosts);
  std::cout << folder.string() << '\n';
  std::cerr << std::format(
      "quarry: give workers {} and {}, and submitters {} and {}; {} is for the coordinator alone\n",
      kCertificateFile, kWorkerTokenFile, kCertificateFile, kSubmitterTokenFile, kKeyFile);
  return 0;
}

int HealthCommand(const Arguments& arguments) {
  Client(Home(), arguments.coordinator).Ping();
  return 0;
}

int GcCommand(const Arguments& arguments) {
  proto::CollectRequest request;
  if (arguments.keep_bytes) request.set_keep_bytes(*arguments.keep_bytes);
  request.set_grace_seconds(arguments.grace_seconds);
  proto::CollectReply reply;
  WithCoordinator(arguments,
                  [&](Client& client, Coordinator*) { reply = client.Collect(request); });
  std::cout << (arguments.json ? nlohmann::json{{"freed_bytes", reply.freed_bytes()},
                                                {"kept_bytes", reply.kept_bytes()}}
                                     .dump(2)
                               : std::format("Freed {}. Results and saved states take {}.",
                                             FormatBytes(reply.freed_bytes()),
                                             FormatBytes(reply.kept_bytes())))
            << '\n';
  return 0;
}

int BackupCommand(const Arguments& arguments) {
  WithCoordinator(arguments, [&](Client& client, Coordinator*) {
    ReplaceFile(arguments.file, client.Dump().SerializeAsString(), 0600);
  });
  return 0;
}

int RestoreCommand(const Arguments& arguments) {
  proto::Backup backup;
  if (!fs::is_regular_file(arguments.file) || !backup.ParseFromString(ReadFile(arguments.file))) {
    throw InputError("{} is no file that `quarry backup` wrote", arguments.file.string());
  }
  const Home home;
  const File lock = LockHome(home, /*queues=*/false);
  Restore(backup, *OpenRocksLedger(home.ledger()));
  return 0;
}

}  // namespace quarry
