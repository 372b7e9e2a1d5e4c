#pragma once

#include "rpc/client.h"

namespace quarry {

// Sends the coordinator those of the recipe's local files that it cannot or may not read where they
// are, and lists them in the request. Of a model folder, only weights and side files go.
void UploadFiles(Client& client, proto::SubmitRequest& request);

}  // namespace quarry
