#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "proto/source.pb.h"

namespace quarry {

// What the Hub offers. Errors are as in hub/client.h.

struct ListedModel {
  // At the head of its main branch.
  proto::HubRevision revision;
  // ISO 8601, in UTC.
  std::string created;
  bool gated = false;
  // Zero if the Hub does not say.
  uint64_t weights = 0;
  // Such as "license:mit", "gguf" and "base_model:quantized:OWNER/NAME".
  std::vector<std::string> tags;
};

// All of them, from every page.
std::vector<ListedModel> ListModels(const std::string& author);

// Whether its files may be downloaded, which a listing does not tell.
bool MayDownload(const proto::HubRevision& repository);

}  // namespace quarry
