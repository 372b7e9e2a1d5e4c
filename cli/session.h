#pragma once

#include <functional>
#include <string>

#include "cli/commands.h"

namespace quarry {

// How a command reaches a coordinator, and follows a run there.

// Waits for a process that was just killed, and with `queues` for another `quarry run` too. An
// InputError if a coordinator has the home.
File LockHome(const Home& home, bool queues);
// For a coordinator that serves one command, with the home locked.
CoordinatorOptions PrivateCoordinator();
// If it serves one, says where its dashboard is, and where to find the token.
void AnnounceDashboard(const Coordinator& coordinator, const Home& home);

// With the coordinator that is named or running, or else a private one, which is then passed too.
void WithCoordinator(const Arguments& arguments,
                     const std::function<void(Client&, Coordinator* own)>& use);

// Passes each batch of news to `show`, across restarts of the coordinator, until the run ends.
proto::RunStatus WatchToEnd(Client& client, const std::string& id,
                            const std::function<void(const proto::WatchReply&)>& show);

// Shows a run's progress until it ends, calling `between` at every turn. Throws Interruption.
proto::RunStatus Follow(Client& client, const std::string& id,
                        const std::function<void()>& between = nullptr);

// Throws a run's error, unless it is done.
void RequireDone(const proto::RunStatus& status);

// Prints the outputs that a run has, which may be in `folder`. Then as RequireDone.
int ShowResult(const proto::RunStatus& status, const fs::path& folder, const Arguments& arguments);

}  // namespace quarry
