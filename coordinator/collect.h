#pragma once

#include "coordinator/desk.h"
#include "coordinator/uploads.h"

namespace quarry {

// Frees blobs that nothing refers to and uploads that no run has used for a week, and what else
// the request asks for. Safe beside running runs.
proto::CollectReply Collect(const proto::CollectRequest& request, Desk& desk, const Store& store,
                            Uploads& uploads);

}  // namespace quarry
