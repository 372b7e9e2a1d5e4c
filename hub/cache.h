#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/file.h"
#include "hub/client.h"
#include "hub/digest_memo.h"
#include "proto/source.pb.h"

namespace quarry {

// The download cache that Quarry shares with the Hub's Python tools, in their layout.

// HF_HOME, or its default.
fs::path HubHome();

// Pins a branch, tag or commit. The cache answers when the Hub cannot be reached.
proto::HubRevision PinRevision(const std::string& id, bool dataset, const std::string& revision);

// Asks the Hub only once for each commit.
HubListing CachedListing(const proto::HubRevision& revision);

// Where the file is, or will be once fetched.
fs::path BlobPath(const proto::HubRevision& revision, const HubFile& file);

// Lets the Python tools find a file that is in the cache.
void LinkIntoSnapshot(const proto::HubRevision& revision, const proto::SourceFile& file);

// Takes a blob out, with the links to it. It need not be there.
void RemoveFromCache(const fs::path& blob);

// Brings the file to `file.path` unless it is there intact. Goes on with a part that an earlier
// process left, and checks the digest before anyone can see the file.
void Fetch(const proto::HubRevision& revision, proto::SourceFile file, const DigestMemo& digests,
           const std::function<void(double fraction)>& progress);

// For what only saves work later, so that a read-only cache still serves.
void TryWriting(const std::function<void()>& write);

// Gives the digest that the Hub lists for the file, once it has been fed the content.
Hasher HasherFor(const proto::SourceFile& file);
InputError WrongDigest(const proto::HubRevision& revision, const proto::SourceFile& file);

}  // namespace quarry
