#pragma once

#include "coordinator/http_server.h"

namespace quarry {

class Desk;
class Watcher;

// The dashboard's page, and the JSON that dashboard.js asks for. It changes nothing.
Site DashboardSite(Desk& desk, const Watcher& watcher);

}  // namespace quarry
