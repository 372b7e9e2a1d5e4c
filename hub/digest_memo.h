#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/digest.h"
#include "base/error.h"
#include "base/file.h"
#include "proto/source.pb.h"

namespace quarry {

// Remembers the digests of outside files, so that each is hashed again only when it has changed.
class DigestMemo {
 public:
  // The SHA-256, git's object id for a small Hub file, or a hash of the pieces of large weights.
  enum class Kind { kWhole, kGit, kPieces };

  // Keeps its notes under the state folder `home`. Without one it reads no file at all, and the
  // digests that it makes up are good only for telling files apart in a preview.
  explicit DigestMemo(std::optional<fs::path> home) : home_(std::move(home)) {}

  // Sets the digest and stamp of the local file at `file.path`.
  void Identify(proto::SourceFile& file) const;

  // Sets the stamp if the file at `file.path` has `file.digest`.
  bool Confirm(proto::SourceFile& file) const;

  // Notes that the file at `file.path` has just been found to have `file.digest`.
  void Remember(const proto::SourceFile& file) const;

 private:
  std::string Digest(const fs::path& path, const std::string& stamp, Kind kind) const;
  void Note(const fs::path& path, const std::string& stamp, const std::string& digest) const;

  std::optional<fs::path> home_;
};

// Whether the content at `path` has `digest`, of any kind.
bool HasDigest(const fs::path& path, const std::string& digest);

// Gives git's id of a file of this size, once it has been fed the content.
Hasher GitHasher(uint64_t size);

InputError SourceChanged(const proto::SourceFile& file);

// Has CheckedPath give these paths, which are known to be right, for these digests.
void RelocateSources(std::map<std::string, std::string> paths);

// Where to read a planned file. An InputError if it has changed or gone since it was planned.
fs::path CheckedPath(const proto::SourceFile& file);

}  // namespace quarry
