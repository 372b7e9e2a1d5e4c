#include <openssl/crypto.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/completion.h"
#include "cli/table.h"

namespace quarry {
namespace {

using Command = std::function<int(const Arguments&)>;

// Only a worker's child can tell which devices there are.
CLI::Validator IsDevice() {
  const auto check = [](const std::string& name) -> std::string {
    if (name.starts_with("cpu:")) return "write cpu without a number";
    return name.empty() ? "name a device, such as cpu or cuda:0" : "";
  };
  return {check, ""};
}

std::string ExamplesText(const std::vector<std::string>& lines) {
  return "Examples:\n  quarry " + Join(lines, "\n  quarry ");
}

// Declares a command and its options, which fill one shared Arguments.
class Declare {
 public:
  Declare(CLI::App& app, Arguments& arguments, Command& chosen, const char* name,
          const char* summary, const Command& command)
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

  // In bytes, written as 8GB.
  template <typename T>
  Declare& Size(const char* name, T& value, const char* help, const CLI::Validator& check = {}) {
    command_.add_option(name, value, help)
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true))
        ->check(check)
        ->type_name("SIZE");
    return *this;
  }

  template <typename T>
  Declare& Repeated(const char* name, std::vector<T>& values, const char* help) {
    command_.add_option(name, values, help)->allow_extra_args(false);
    return *this;
  }

  Declare& Examples(const std::vector<std::string>& lines) {
    command_.footer(ExamplesText(lines));
    return *this;
  }

  Declare& Set() {
    return Repeated("--set", arguments_.settings, "Override a key: quantize.scheme=W8A16");
  }
  Declare& Recipe() { return Set().Required("recipe", arguments_.recipe, "A YAML recipe"); }

  Declare& Urgency() {
    return Option("--priority", arguments_.priority, "Runs of a higher one go first (default: 0)")
        .Option("--share", arguments_.share,
                "Its share of the workers, among runs of one priority (default: 1)",
                CLI::Range(1, 1000));
  }

  Declare& Cluster() {
    command_
        .add_option("--coordinator", arguments_.coordinator,
                    "HOST:PORT (default: the one that is running in QUARRY_HOME)")
        ->envname("QUARRY_COORDINATOR");
    return *this;
  }

  Declare& Work() {
    return Size("--memory", arguments_.memory_bytes,
                "The most that each worker's jobs may use, such as 8GB (default: no limit)",
                CLI::Range(100'000'000ULL, 1ULL << 60))
        .Option("--threads", arguments_.threads,
                "Threads for each worker (default: share all cores)", CLI::Range(1, 4096))
        .Option("--save-every", arguments_.save_seconds,
                "Seconds between a job's saves of its state (default: 60)", CLI::NonNegativeNumber);
  }

  Declare& Devices() {
    command_
        .add_option("--device", arguments_.devices,
                    "Where to compute, such as cpu or cuda:0,cuda:2 (default: every GPU, else cpu)")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->check(IsDevice());
    return *this;
  }

  Declare& Scoring() {
    return Repeated("--set", arguments_.settings, "Set a key of eval: data=held-out.txt")
        .Devices()
        .Work()
        .Cluster()
        .Json();
  }

  Declare& Run() { return Required("run", arguments_.run, "A run's id").Cluster(); }
  Declare& Json() { return Flag("--json", arguments_.json, "Print JSON"); }
  Declare& Wait() { return Flag("--wait", arguments_.wait, "Show progress until the run ends"); }

 private:
  CLI::App& command_;
  Arguments& arguments_;
};

using Add = std::function<Declare(const char* name, const char* summary, const Command&)>;

void DeclareWorker(Declare worker, Arguments& a) {
  worker.Examples({"worker --coordinator quarry.example.org:7463 --device cuda:0"})
      .Cluster()
      .Option("--device", a.device, "cpu, cuda:N, xpu:N or another of libtorch's (default: cpu)",
              IsDevice())
      .Work()
      .Option("--name", a.name, "Unique to this process (default: the host's, with a random part)")
      .Option("--cache", a.cache,
              "A folder for downloads and working files (default: in QUARRY_HOME)")
      .Size("--cache-limit", a.cache_limit,
            "The most that it keeps there between jobs (default: 50GB)")
      .Option("--drain", a.drain_seconds,
              "Seconds for a job to save its state after SIGTERM (default: 25)",
              CLI::NonNegativeNumber)
      .Option("--idle-exit", a.idle_seconds, "Stop after this many seconds without a job",
              CLI::NonNegativeNumber)
      .Flag("--json", a.json, "Print each event as a line of JSON");
}

void DeclareWatch(CLI::App& watch, Arguments& a, Command& chosen) {
  watch.require_subcommand(1);
  Declare(watch, a, chosen, "add", "Store a watch, or change the one of its name", WatchAddCommand)
      .Examples({"watch add recipes/nightly.yaml"})
      .Required("file", a.file, "A YAML file such as recipes/nightly.yaml")
      .Set()
      .Cluster()
      .Json();
  Declare(watch, a, chosen, "list", "Show each watch and its last night", WatchListCommand)
      .Cluster()
      .Json();
  Declare(watch, a, chosen, "remove", "Forget a watch; its runs go on", WatchRemoveCommand)
      .Required("name", a.watch, "The watch's name")
      .Cluster();
  Declare(watch, a, chosen, "now", "Make a pass without waiting for the schedule", WatchNowCommand)
      .Option("name", a.watch, "A watch's name (default: all)")
      .Flag("--dry-run", a.dry_run, "Only show what would run")
      .Cluster()
      .Json();
}

void DeclareLocal(const Add& add, Arguments& a) {
  add("init", "Write a starter recipe for a model", InitCommand)
      .Examples({"init HuggingFaceTB/SmolLM2-135M-Instruct", "init ./my-model --out mine.yaml"})
      .Required("model", a.source, "A Hub id or a folder")
      .Option("--out", a.out, "The file to write (default: recipe.yaml)");
  add("run", "Run a recipe on this machine, or go on where it stopped", RunCommand)
      .Examples({"run recipe.yaml", "run recipe.yaml --set quantize.scheme=W8A16 --out eight"})
      .Recipe()
      .Option("--out", a.out, "Where to put the results (default: quarry-out/RECIPE)")
      .Option("--workers", a.workers,
              "Worker processes (default: one for each device, or up to 8 on the CPU if nothing is "
              "calibrated or scored)",
              CLI::Range(1, 1024))
      .Flag("--dashboard", a.dashboard, "Serve the dashboard on loopback, and print its URL")
      .Devices()
      .Work()
      .Json();
  add("plan", "Show what a recipe would do", PlanCommand)
      .Examples({"plan recipe.yaml --set outputs=gguf"})
      .Recipe()
      .Json();
  add("eval", "Score quantized models against their source, whoever made them", EvalCommand)
      .Examples({"eval ./quantized --source ./my-model --set data=held-out.txt"})
      .Required("folders", a.subjects, "Folders, GGUF files or Hub ids")
      .Required("--source", a.source, "The model that they were made from")
      .Scoring();
  add("compare", "Put several runs or quantized models in one table", CompareCommand)
      .Examples({"compare quarry-out/recipe eight"})
      .Required("things", a.subjects, "Runs' ids, folders of results, or models to score")
      .Option("--source", a.source, "The model that those to score were made from")
      .Scoring();
}

void DeclareServers(const Add& add, Arguments& a) {
  CoordinatorOptions& serving = a.serving;
  add("coordinator", "Serve runs to workers", CoordinatorCommand)
      .Examples({"coordinator --dashboard 127.0.0.1:7465",
                 "coordinator --listen 0.0.0.0:7463 --store s3://bucket/quarry"})
      .Option("--listen", serving.listen,
              "HOST:PORT; any but loopback uses TLS (default: 127.0.0.1:7463)")
      .Option("--secrets", serving.secrets, "What `certify` wrote (default: in QUARRY_HOME)",
              CLI::ExistingDirectory)
      .Option("--store", serving.store,
              "A shared folder or s3://BUCKET/PREFIX (default: stream from QUARRY_HOME)")
      .Size("--store-limit", serving.scheduler.store_limit,
            "Past this, drop the results that were used longest ago (default: none)")
      .Repeated("--allow-path", serving.roots, "A folder whose files submitters' recipes may name")
      .Repeated("--watch", serving.watches, "A file to take as `watch add` does")
      .Option("--metrics", serving.metrics, "HOST:PORT for Prometheus (default: none)")
      .Option("--dashboard", serving.dashboard, "HOST:PORT for browsers (default: none)")
      .Option("--lease", serving.scheduler.lease_seconds,
              "Seconds of silence after which a worker's job goes to another (default: 15)",
              CLI::Range(1.0, 86400.0))
      .Option("--stall", serving.scheduler.stall_seconds,
              "Seconds without progress after which a job is started again (default: 1800)",
              CLI::Range(1.0, 1e7))
      .Flag("--json", a.json, "Print each event as a line of JSON");
  DeclareWorker(add("worker", "Claim and run a coordinator's jobs", WorkerCommand), a);
}

void DeclareRuns(const Add& add, Arguments& a) {
  add("submit", "Give a recipe to a coordinator, and print the run's id", SubmitCommand)
      .Examples({"submit recipe.yaml --wait"})
      .Recipe()
      .Urgency()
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
  add("resume", "Go on with a failed or cancelled run", ResumeCommand)
      .Examples({"resume RUN --set calibration.samples=64"})
      .Run()
      .Set()
      .Urgency()
      .Wait()
      .Json();
  add("fetch", "Copy a finished run's results", FetchCommand)
      .Examples({"fetch RUN --out results"})
      .Run()
      .Required("--out", a.out, "Where to put them")
      .Json();
  add("publish", "Upload a finished run's outputs to the Hub", PublishCommand)
      .Examples({"publish RUN --repo 'my-org/{model}-{scheme}'"})
      .Run()
      .Option("--repo", a.repo, "Such as my-org/{model}-{scheme} (default: the recipe's)")
      .Set()
      .Json();
}

void DeclareUpkeep(const Add& add, Arguments& a) {
  add("certify", "Make a cluster's certificate and tokens", CertifyCommand)
      .Examples({"certify quarry.example.org 10.0.0.5"})
      .Required("hosts", a.hosts, "The names or addresses by which the coordinator is reached")
      .Option("--out", a.out, "Where to put them (default: in QUARRY_HOME)");
  add("health", "Succeed if the coordinator answers", HealthCommand).Cluster();
  add("gc", "Free what the store need not hold", GcCommand)
      .Examples({"gc --keep 100GB"})
      .Size("--keep", a.keep_bytes, "Also drop results that no running run has, down to this size")
      .Option("--grace", a.grace_seconds, "Seconds for which a new blob is spared (default: 3600)",
              CLI::NonNegativeNumber)
      .Cluster()
      .Json();
  add("backup", "Copy the ledger to a file", BackupCommand)
      .Required("file", a.file, "Where to put it")
      .Cluster();
  add("restore", "Fill an empty ledger from a backup", RestoreCommand)
      .Required("file", a.file, "The backup");
}

int Main(int argc, char** argv) {
  CLI::App app("Quantizes and scores language models, block by block, and never loses work.",
               "quarry");
  app.set_version_flag("--version", "quarry " QUARRY_VERSION);
  app.require_subcommand(0, 1);
  app.get_formatter()->enable_footer_formatting(false);
  Arguments a;
  Command chosen = nullptr;
  const Add add = [&](const char* name, const char* summary, const Command& command) {
    return Declare(app, a, chosen, name, summary, command);
  };

  DeclareLocal(add, a);
  DeclareServers(add, a);
  DeclareRuns(add, a);
  DeclareWatch(*app.add_subcommand("watch", "Quantize new releases every night"), a, chosen);
  DeclareUpkeep(add, a);
  add("schema", "Print the JSON Schema of recipes, for editors", SchemaCommand)
      .Examples({"schema >quarry.schema.json"});
  std::string shell;
  add("completion", "Print a script that completes commands in a shell",
      [&](const Arguments&) {
        std::cout << CompletionScript(
            app, Choose("shell", shell, std::vector<std::string>{"bash", "zsh", "fish"}));
        return 0;
      })
      .Examples({"completion bash >>~/.bashrc"})
      .Required("shell", shell, "bash, zsh or fish");
  // After the commands, which would inherit it.
  app.footer(ExamplesText({"init HuggingFaceTB/SmolLM2-135M-Instruct", "plan recipe.yaml",
                           "run recipe.yaml", "run --help"}));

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
  // gRPC's threads may still use OpenSSL while the process exits.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  try {
    return quarry::Main(argc, argv);
  } catch (const quarry::InputError& error) {
    return Report(error, quarry::kExitBadInput);
  } catch (const quarry::GateFailure& error) {
    return Report(error, quarry::kExitGate);
  } catch (const quarry::Interruption& error) {
    return Report(error, 128 + quarry::Interrupted());
  } catch (const std::exception& error) {
    return Report(error, quarry::kExitFailed);
  }
}
