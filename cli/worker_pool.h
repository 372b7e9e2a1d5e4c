#pragma once

#include <string>

#include "cli/commands.h"

namespace quarry {

int ThreadsPerWorker(const Arguments& arguments);

// Follows a run with workers of this process's own.
proto::RunStatus FollowWithWorkers(Client& client, Coordinator& coordinator, const std::string& id,
                                   const Arguments& arguments);

// With those if the coordinator is this process's `own`, which is null otherwise.
proto::RunStatus FollowAnywhere(Client& client, Coordinator* own, const std::string& id,
                                const Arguments& arguments);

}  // namespace quarry
