#include <CLI/CLI.hpp>
#include <iostream>

#include "base/error.h"
#include "base/interrupt.h"
#include "cli/commands.h"
#include "cli/table.h"

namespace quarry {
namespace {

using Command = int (*)(const Arguments&);

// Declares a command and its options, which fill one shared Arguments.
class Declare {
 public:
  Declare(CLI::App& app, Arguments& arguments, Command& chosen, const char* name,
          const char* summary, Command command)
      : command_(*app.add_subcommand(name, summary)), arguments_(arguments) {
    command_.callback([&chosen, command] { chosen = command; });
  }

  template <typename T>
  Declare& Option(const char* name, T& value, const char* help, const CLI::Validator& check = {}) {
    command_.add_option(name, value, help)->check(check);
    return *this;
  }

  Declare& Flag(const char* name, bool& value, const char* help) {
    command_.add_flag(name, value, help);
    return *this;
  }

  template <typename T>
  Declare& Required(const char* name, T& value, const char* help) {
    command_.add_option(name, value, help)->required();
    return *this;
  }

  Declare& Recipe() {
    command_.add_option("--set", arguments_.settings, "Override a key: quantize.scheme=W8A16")
        ->allow_extra_args(false);
    return Required("recipe", arguments_.recipe, "A YAML recipe");
  }

  Declare& Cluster() {
    command_
        .add_option("--coordinator", arguments_.coordinator,
                    "HOST:PORT (default: the one that is running in QUARRY_HOME)")
        ->envname("QUARRY_COORDINATOR");
    return *this;
  }

  Declare& Work() {
    command_
        .add_option("--memory", arguments_.memory_bytes,
                    "The most that each worker's jobs may use, such as 8GB (default: no limit)")
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true))
        ->check(CLI::Range(100'000'000ULL, 1ULL << 60));
    return Option("--threads", arguments_.threads,
                  "Threads for each worker (default: share all cores)", CLI::Range(1, 4096))
        .Option("--save-every", arguments_.save_seconds,
                "Seconds between a job's saves of its state (default: 60)", CLI::NonNegativeNumber);
  }

  Declare& Run() { return Required("run", arguments_.run, "A run's id").Cluster(); }
  Declare& Json() { return Flag("--json", arguments_.json, "Print JSON"); }
  Declare& Wait() { return Flag("--wait", arguments_.wait, "Show progress until the run ends"); }

 private:
  CLI::App& command_;
  Arguments& arguments_;
};

int Main(int argc, char** argv) {
  CLI::App app("Quantizes and scores language models, block by block, and never loses work.",
               "quarry");
  app.set_version_flag("--version", "quarry " QUARRY_VERSION);
  app.require_subcommand(0, 1);
  Arguments a;
  Command chosen = nullptr;
  const auto add = [&](const char* name, const char* summary, Command command) {
    return Declare(app, a, chosen, name, summary, command);
  };

  add("run", "Run a recipe on this machine, or go on where it stopped", RunCommand)
      .Recipe()
      .Option("--out", a.out, "Where to put the results (default: quarry-out/RECIPE)")
      .Option("--workers", a.workers,
              "Worker processes (default: 1, or up to 8 if nothing is calibrated or scored)",
              CLI::Range(1, 1024))
      .Work()
      .Json();
  add("plan", "Show what a recipe would do", PlanCommand).Recipe().Json();
  add("coordinator", "Serve runs to workers", CoordinatorCommand)
      .Option("--listen", a.listen, "A loopback HOST:PORT (default: 127.0.0.1:7463)")
      .Option("--lease", a.lease_seconds,
              "Seconds of silence after which a worker's job goes to another (default: 15)",
              CLI::Range(1.0, 86400.0));
  add("worker", "Claim and run a coordinator's jobs", WorkerCommand)
      .Cluster()
      .Option("--device", a.device, "Where to compute", CLI::IsMember({"cpu"}))
      .Work();
  add("submit", "Give a recipe to a coordinator, and print the run's id", SubmitCommand)
      .Recipe()
      .Cluster()
      .Wait()
      .Json();
  add("status", "List the runs, or show one", StatusCommand)
      .Option("run", a.run, "A run's id")
      .Cluster()
      .Json();
  add("logs", "Print a run's log", LogsCommand)
      .Run()
      .Flag("-f,--follow", a.follow, "Go on until the run ends");
  add("cancel", "Stop a run, keeping what it has computed", CancelCommand).Run().Json();
  add("resume", "Go on with a failed or cancelled run", ResumeCommand).Run().Wait().Json();
  add("fetch", "Copy a finished run's results", FetchCommand)
      .Run()
      .Required("--out", a.out, "Where to put them")
      .Json();

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitBadInput;
  }
  if (chosen != nullptr) return chosen(a);
  std::cerr << app.help();
  return kExitBadInput;
}

int Report(const std::exception& error, int status) {
  std::cerr << "quarry: " << Printable(error.what()) << '\n';
  return status;
}

}  // namespace
}  // namespace quarry

int main(int argc, char** argv) {
  using quarry::Report;
  try {
    return quarry::Main(argc, argv);
  } catch (const quarry::InputError& error) {
    return Report(error, quarry::kExitBadInput);
  } catch (const quarry::Interruption& error) {
    return Report(error, 128 + quarry::Interrupted());
  } catch (const std::exception& error) {
    return Report(error, quarry::kExitFailed);
  }
}
