// `quarry run`: the real coordinator in this process, and real workers as its children.

#include <iostream>

#include "base/interrupt.h"
#include "cli/commands.h"
#include "cli/deliver.h"
#include "cli/session.h"
#include "cli/worker_pool.h"
#include "coordinator/coordinator.h"
#include "coordinator/plan/planner.h"
#include "coordinator/report.h"
#include "recipe/recipe.h"

namespace quarry {

int RunCommand(const Arguments& arguments) {
  const proto::Recipe recipe = LoadRecipe(arguments.recipe, arguments.settings);
  const fs::path out =
      arguments.out.empty() ? "quarry-out" / arguments.recipe.stem() : arguments.out;
  const Home home;
  const File lock = LockHome(home, /*queues=*/true);
  // Planning can take long over new files, and until it is done there is nothing to stop in order.
  const proto::Plan plan = MakePlan(recipe, home.root());
  for (const proto::PlannedOutput& output : plan.outputs()) CheckDestination(out, output.name());

  CatchInterrupts();
  CoordinatorOptions options = PrivateCoordinator();
  if (arguments.dashboard) options.dashboard = "127.0.0.1:0";
  Coordinator coordinator(home, options);
  AnnounceDashboard(coordinator, home);
  Client client(home, coordinator.address());
  const BlobStore store(home.store());
  proto::SubmitRequest request;
  request.set_id(NewRunId());
  *request.mutable_recipe() = plan.recipe();
  proto::RunStatus status = client.Submit(request);
  for (std::set<std::string> remade;; status = client.Resume(request)) {
    try {
      if (!HasEnded(status))
        status = FollowWithWorkers(client, coordinator, request.id(), arguments);
      Deliver({client, &store}, status, out);
      break;
    } catch (const Interruption&) {
      DeliverLog(client, client.Cancel(request.id()).id(), out);
      std::cerr << "quarry: stopped; the same command goes on from here\n";
      return 128 + Interrupted();
    } catch (const DamagedBlob& error) {
      if (!remade.insert(error.blob().digest()).second) throw;
      std::cerr << std::format("quarry: {}, and is made again\n", error.what());
      client.CheckBlob(error.blob());
    }
  }
  return ShowResult(status, out, arguments);
}

}  // namespace quarry
