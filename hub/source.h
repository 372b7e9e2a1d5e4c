#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "proto/source.pb.h"

namespace quarry {

// A folder of files, on this machine or in a Hub repository at one commit. What the user can mend
// (no such folder, repository or revision; no access) is an InputError.
class Source {
 public:
  virtual ~Source() = default;

  // Nothing for a local folder.
  virtual std::optional<proto::HubRevision> revision() const = 0;

  // Relative to the folder, and sorted.
  virtual std::vector<std::string> Names() const = 0;

  // A Hub file is described without being downloaded. A local file is hashed once, and again only
  // when it has changed.
  virtual proto::SourceFile Describe(const std::string& name) = 0;

  // Part of a file; nothing else of a large Hub file is downloaded.
  virtual std::string Read(const std::string& name, uint64_t offset, uint64_t count) = 0;
};

// `model` is as in a recipe. Digests of local files are remembered under `home`.
std::unique_ptr<Source> OpenModel(const std::string& model, const fs::path& home);

// The files, in reading order, of a recipe's `data`: one local file, or a Hub data set's.
struct DataFiles {
  std::optional<proto::HubRevision> revision;
  std::vector<proto::SourceFile> files;
};
DataFiles OpenData(const std::string& data, const fs::path& home);

}  // namespace quarry
