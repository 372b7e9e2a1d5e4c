#pragma once

#include <string>

#include "coordinator/desk.h"

namespace quarry {

// A worker inside the coordinator, for fetch jobs alone. So only the coordinator needs the Hub and
// its token, and it has every source that other workers ask for. Returns once the desk closes.
void RunFetcher(Desk& desk, const std::string& name);

}  // namespace quarry
