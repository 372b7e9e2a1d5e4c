#pragma once

#include <functional>
#include <map>
#include <string>

#include "coordinator/desk.h"

namespace quarry {

// A job that the coordinator does itself. So only it needs the Hub and a token, and it has every
// source that workers ask for. `progress` may be called from any thread, and throws once the job is
// no longer wanted.
using Errand = std::function<proto::JobResult(const proto::Assignment& assignment,
                                              const std::function<void(double)>& progress)>;

// By stage; see kCoordinatorStages.
using Errands = std::map<std::string, Errand, std::less<>>;

// Those that download.
Errands FetchErrands();

// A worker inside the coordinator, for these jobs alone. Returns once the desk closes.
void RunErrands(Desk& desk, const Errands& errands, const std::string& name);

}  // namespace quarry
