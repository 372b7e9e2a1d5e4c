#pragma once

#include <optional>
#include <string>

#include "base/file.h"

namespace quarry {

inline constexpr const char* kDefaultAddress = "127.0.0.1:7463";

// The state folder: QUARRY_HOME, or ~/.local/state/quarry. Through it, processes of one user find
// their coordinator and its token without any set-up.
class Home {
 public:
  Home();

  const fs::path& root() const { return root_; }
  fs::path ledger() const { return root_ / "ledger"; }
  fs::path store() const { return root_ / "store"; }
  fs::path uploads() const { return root_ / "uploads"; }
  fs::path secrets() const { return root_ / "secrets"; }
  fs::path publishing() const { return root_ / "publishing"; }
  fs::path webhooks() const { return root_ / "webhooks"; }
  fs::path cache() const { return root_ / "cache"; }

  // Makes this process the home's one coordinator, until the file is closed. Nothing if another is.
  std::optional<File> TryLock() const;

  // QUARRY_TOKEN, what QUARRY_TOKEN_FILE holds, or else the home's private token file. MakeToken
  // creates that if need be, and is for the holder of the lock.
  std::optional<std::string> Token() const;
  std::string MakeToken() const;

  void Announce(const std::string& address) const;
  // Where the home's coordinator listens; nothing if there is none, or it is private to a
  // `quarry run`.
  std::optional<std::string> AnnouncedAddress() const;

 private:
  fs::path root_;
};

}  // namespace quarry
