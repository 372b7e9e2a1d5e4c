#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "hub/digest_memo.h"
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

  virtual uint64_t Size(const std::string& name) const = 0;

  // A Hub file is described without being downloaded; it has no stamp until it has been.
  virtual proto::SourceFile Describe(const std::string& name) = 0;

  // Part of a file; nothing else of a large Hub file is downloaded.
  virtual std::string Read(const std::string& name, uint64_t offset, uint64_t count) = 0;
};

// `model` is as in a recipe.
std::unique_ptr<Source> OpenModel(const std::string& model, const DigestMemo& digests);

// `name` is OWNER/NAME[@REVISION].
proto::HubRevision PinRepository(const std::string& name, bool dataset);

}  // namespace quarry
