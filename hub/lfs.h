#pragma once

#include <functional>
#include <string>
#include <vector>

#include "hub/api.h"
#include "hub/publish.h"

namespace quarry {

// The bytes of `file` from `offset` on, as far as one read gives them.
std::string ReadSome(const UploadFile& file, uint64_t offset);

// The file's bytes are not those that it was said, or first seen, to have.
std::runtime_error FileChanged(const UploadFile& file);

// Puts files into the repository's store of large files, several files and parts at once, and sets
// the digests that are missing. The store never accepts bytes that differ from their digest.
// `branch` is empty for a pull request. `state` and `progress` are those of Publish.
void StoreLargeFiles(const HubApi& hub, const std::string& branch,
                     const std::vector<UploadFile*>& files, const fs::path& state,
                     const std::function<void(double)>& progress);

}  // namespace quarry
