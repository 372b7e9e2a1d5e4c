#include "cli/session.h"

#include <iostream>

#include "base/digest.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "cli/run_view.h"
#include "coordinator/gate.h"
#include "coordinator/report.h"

namespace quarry {

using proto::RunStatus;
using std::chrono::milliseconds;

File LockHome(const Home& home, bool queues) {
  for (int tries = 0;; ++tries) {
    if (std::optional<File> lock = home.TryLock()) return std::move(*lock);
    // A process that was just killed, or a client's look at the lock, lets go in a moment.
    constexpr int kPatience = 20;
    if (tries >= kPatience && !queues) {
      throw InputError("another quarry is using {}; stop it, or set QUARRY_HOME to another folder",
                       home.root().string());
    }
    if (const auto address = home.AnnouncedAddress(); address && tries >= kPatience) {
      throw InputError(
          "a coordinator at {} is using {}; use `quarry submit`, or set QUARRY_HOME to another "
          "folder",
          *address, home.root().string());
    }
    if (tries == kPatience) {
      std::cerr << "quarry: waiting for the other `quarry run` in " << home.root().string() << '\n';
    }
    if (!Sleep(std::chrono::milliseconds(50))) throw Interruption();
  }
}

CoordinatorOptions PrivateCoordinator() {
  // Workers that die are noticed at once, so leases need not run out on a machine that was paused.
  return {.listen = "unix-abstract:quarry-" + RandomHex(16),
          .scheduler = {.lease_seconds = 600, .stall_seconds = INFINITY, .attached = true}};
}

void AnnounceDashboard(const Coordinator& coordinator, const Home& home) {
  if (coordinator.dashboard_url().empty()) return;
  const std::string place = GetEnv("QUARRY_TOKEN")
                                ? "QUARRY_TOKEN"
                                : GetEnv("QUARRY_TOKEN_FILE").value_or(home.root() / "token");
  std::cerr << std::format(
      "quarry: dashboard at {} (give any name, and as the password the token in {})\n",
      coordinator.dashboard_url(), place);
}

void WithCoordinator(const Arguments& arguments,
                     const std::function<void(Client&, Coordinator*)>& use) {
  const Home home;
  if (!arguments.coordinator.empty() || home.AnnouncedAddress()) {
    Client client(home, arguments.coordinator);
    return use(client, nullptr);
  }
  const File lock = LockHome(home, /*queues=*/true);
  Coordinator coordinator(home, PrivateCoordinator());
  Client client(home, coordinator.address());
  use(client, &coordinator);
}

RunStatus WatchToEnd(Client& client, const std::string& id,
                     const std::function<void(const proto::WatchReply&)>& show) {
  proto::WatchReply news;
  for (uint64_t lines = 0;; lines += news.log_size()) {
    if (Interrupted() != 0 ||
        !Persist([&] { news = client.Watch(id, lines, milliseconds(200)); })) {
      throw Interruption();
    }
    show(news);
    if (HasEnded(news.status())) return news.status();
  }
}

RunStatus Follow(Client& client, const std::string& id, const std::function<void()>& between) {
  ProgressView view;
  return WatchToEnd(client, id, [&](const proto::WatchReply& news) {
    view.Show(news);
    if (between) between();
  });
}

void RequireDone(const RunStatus& status) {
  if (status.state() == RunStatus::DONE) return;
  if (status.invalid_input()) throw InputError("{}", status.error());
  if (!status.error().empty() && status.error() == GateFailures(status))
    throw GateFailure(status.error());
  if (status.state() == RunStatus::FAILED) throw std::runtime_error(status.error());
  throw std::runtime_error(
      std::format("run {} {}", status.id(),
                  status.state() == RunStatus::RUNNING ? "has not finished yet" : "was cancelled"));
}

int ShowResult(const RunStatus& status, const fs::path& folder, const Arguments& arguments) {
  if (arguments.json) std::cout << ReportJson(status);
  if (!arguments.json && !status.outputs().empty()) std::cout << ResultText(status, folder);
  RequireDone(status);
  return 0;
}

}  // namespace quarry
