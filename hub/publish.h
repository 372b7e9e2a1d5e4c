#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/file.h"

namespace quarry {

// Writing to the Hub. Passing faults are retried, then thrown as NetworkError. A refusal that the
// user can mend is an InputError. No message holds a token or a signed URL.

struct HubTarget {
  std::string endpoint;
  // OWNER/NAME.
  std::string id;
  bool dataset = false;
  std::string token;
  // A new repository is made so. Nothing is sent to a public one unless this is false.
  bool is_private = true;
  // Made if it is missing, from the repository's first commit.
  std::string branch = "main";
  // The commit is proposed for the branch instead.
  bool pull_request = false;

  // What the files are made from. An earlier upload of another subject counts as another's files.
  std::string subject;
  // What becomes of files that no earlier upload put there, or that were changed since.
  enum class Others { kRefuse, kRemove, kKeep };
  Others others = Others::kRefuse;

  // Nothing on the Hub keeps a pull request from being opened twice. So one that was asked for
  // without an answer gets this long to appear: twice the Hub's own limit on a request.
  double settle_seconds = 120;
};

struct UploadFile {
  // In the repository.
  std::string path;
  uint64_t size = 0;
  // Worked out if it is empty.
  std::string sha256;
  // Some of the bytes from `offset` on: at least one, and a few MB at most. Threads call it at
  // once.
  std::function<std::string(uint64_t offset)> read;
  // If set, vouches for the bytes of a file that has no digest, or throws. It runs while the digest
  // is worked out, before any of them is sent.
  std::function<void()> check;
};

UploadFile InlineFile(std::string path, std::string content);

struct HubUpload {
  std::vector<UploadFile> files;
  // The commit's title.
  std::string summary;
  // Uploads with the same one are the same, even if some of their files, such as logs, differ.
  std::string identity;
};

// An InputError unless `id` can name a repository, as OWNER/NAME.
void CheckRepositoryId(const std::string& id);
// By git's rules.
bool IsBranchName(const std::string& name);

// Raises now what Publish would refuse: a bad token, no right to write, a public repository,
// another's files. It changes nothing on the Hub.
void CheckTarget(const HubTarget& target);

// Makes one commit, unless the branch or an open pull request has this upload already, and returns
// the URL of the commit or the pull request. What an earlier upload put there and this one lacks is
// removed, except with Others::kKeep. Notes in the folder `state` let a later process go on with a
// file that was partly sent. `progress` is called from any thread, also while it waits, and stops
// the upload by throwing.
std::string Publish(const HubTarget& target, const HubUpload& upload, const fs::path& state,
                    const std::function<void(double fraction)>& progress);

}  // namespace quarry
