#pragma once

#include <optional>
#include <string>
#include <vector>

#include "hub/api.h"
#include "hub/publish.h"

namespace quarry {

// The file by which Quarry knows its own uploads.
inline constexpr const char* kManifestPath = "quarry.json";

struct Manifest {
  std::string identity;
  std::string subject;
  // Each has a SHA-256. Those that are not in LFS have git's id too.
  HubListing files;

  std::string Serialize() const;
};

// A repository at one commit.
struct Snapshot {
  std::string commit;
  HubListing files;
  // Empty if it has none that can be read.
  Manifest manifest;

  // Whether all of these are there unchanged.
  bool Has(const HubListing& wanted) const;
};

// The repository and the branch that an upload goes to.
class Destination {
 public:
  // Takes the repository and the token of `hub` from `target`. An InputError for a bad name.
  Destination(HubTarget target, HubApi hub);

  const HubApi& hub() const { return hub_; }

  // Whether the repository exists. An InputError if it is public and should not be.
  bool Find();
  // Also reads back what was made.
  void Create();

  // Nothing if the branch is missing.
  std::optional<std::string> Head() const;
  // Where a missing branch starts, so that it takes over nobody's files.
  std::string FirstCommit() const;
  void CreateBranch(const std::string& start) const;

  Snapshot Read(const std::string& commit) const;

  // The paths that no earlier upload of the target's subject left as they are now.
  std::vector<std::string> OthersFiles(const Snapshot& snapshot) const;
  // An InputError if there are some, and the target refuses them.
  void CheckOthersFiles(const Snapshot& snapshot) const;

  // The URL of a pull request for the branch that this user has open, and that `matches`.
  std::optional<std::string> FindPullRequest(
      const std::function<bool(const Snapshot&)>& matches) const;

 private:
  HubTarget target_;
  HubApi hub_;
};

// The Hub keeps this file itself, adding a line for each new LFS file.
inline bool IsAttributes(const std::string& path) { return path == ".gitattributes"; }

}  // namespace quarry
