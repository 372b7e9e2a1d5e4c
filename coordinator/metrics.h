#pragma once

#include "coordinator/desk.h"
#include "coordinator/http_server.h"

namespace quarry {

// /metrics, for Prometheus with the monitor's token.
Site MetricsSite(Desk& desk);

}  // namespace quarry
