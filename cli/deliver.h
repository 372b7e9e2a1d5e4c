#pragma once

#include <string>

#include "base/file.h"
#include "proto/run.pb.h"
#include "rpc/client.h"
#include "store/blob_store.h"

namespace quarry {

// Where a run's files come from.
struct Origin {
  Client& client;
  // The coordinator's, if it is this process's own. It is then read directly.
  const BlobStore* store = nullptr;
};

// An InputError unless output `name` can be put in `folder` without harm to what is there.
void CheckDestination(const fs::path& folder, const std::string& name);

void DeliverLog(Client& client, const std::string& run, const fs::path& folder);

// Writes a run's log to `folder` and, if it has made them, its outputs and reports. Each output
// is complete or absent whenever the process dies. One that is there already is not copied again,
// files that the user has added to it stay, and those that the user has changed move to edited/.
// Throws DamagedBlob.
void Deliver(const Origin& origin, const proto::RunStatus& status, const fs::path& folder);

}  // namespace quarry
