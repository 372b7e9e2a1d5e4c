#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "proto/source.pb.h"

namespace quarry {

// Requests to the Hub, with the token of HF_TOKEN or the Python tools' token file. Passing faults
// are retried, then thrown as NetworkError. A refusal that the user can mend is an InputError.

struct HubFile {
  uint64_t size = 0;
  // Git's id of the file, or of its pointer if it is in LFS.
  std::string git_id;
  // LFS files only.
  std::string sha256;

  const std::string& digest() const { return sha256.empty() ? git_id : sha256; }
};

// By path in the repository.
using HubListing = std::map<std::string, HubFile>;

// HF_ENDPOINT, or the public Hub.
std::string HubEndpoint();

// HF_TOKEN, or the Python tools' token file.
std::optional<std::string> HubToken();

// Whether HF_HUB_OFFLINE forbids requests.
bool HubOffline();

// Whether a path that a server supplied stays inside the folder that it is joined to.
bool IsSafePath(const std::string& path);

// The commit that a branch or tag names.
std::string ResolveRevision(const proto::HubRevision& repository, const std::string& revision,
                            bool retry);

HubListing ListFiles(const proto::HubRevision& revision);

// Passes the bytes [begin, end) of a file to `sink`, in order, going on where a transfer broke.
// `tick` is called while it waits, and stops it by throwing.
void ReadRange(const proto::HubRevision& revision, const std::string& name, uint64_t begin,
               uint64_t end, const std::function<void(std::string_view)>& sink,
               const std::function<void()>& tick = nullptr);

}  // namespace quarry
