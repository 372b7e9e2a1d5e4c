#pragma once

#include <stop_token>

#include "coordinator/desk.h"
#include "coordinator/publish/publisher.h"
#include "proto/watch.pb.h"

namespace quarry {

struct PassContext {
  Desk& desk;
  const Publisher& publisher;
  fs::path home;
  int64_t now;
  // Nothing is started or stored.
  bool dry_run;
  std::stop_token stop;
};

// Looks at all that a watch's authors offer, and starts the runs that are due. Each verdict is
// stored as it is reached, so a pass that is cut short can simply be made again. Throws Unavailable
// if the coordinator stops.
proto::Night MakePass(proto::WatchRecord record, const PassContext& context);

}  // namespace quarry
