#include "rpc/home.h"

#include <fcntl.h>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "rpc/secrets.h"

namespace quarry {

Home::Home()
    : root_(fs::absolute(ExpandHome(
          GetEnv("QUARRY_HOME")
              .value_or(GetEnv("XDG_STATE_HOME").value_or("~/.local/state") + "/quarry")))) {}

std::optional<File> Home::TryLock() const {
  try {
    if (fs::create_directories(root_)) fs::permissions(root_, fs::perms::owner_all);
    File lock(root_ / "lock", O_RDWR | O_CREAT, 0600);
    if (!lock.TryLock()) return std::nullopt;
    fs::remove(root_ / "address");
    return lock;
  } catch (const std::system_error& error) {
    throw InputError("cannot keep state in {} ({}); set QUARRY_HOME to a folder that you can write",
                     root_.string(), error.code().message());
  }
}

std::optional<std::string> Home::Token() const {
  std::optional<std::string> token = GetEnv("QUARRY_TOKEN");
  if (const auto file = GetEnv("QUARRY_TOKEN_FILE"); file && !token)
    token = ReadSecret(ExpandHome(*file));
  if (!token && fs::exists(root_ / "token")) token = ReadFile(root_ / "token");
  if (!token || Trim(*token).empty()) return std::nullopt;
  return std::string(Trim(*token));
}

std::string Home::MakeToken() const {
  if (std::optional<std::string> token = Token()) return *token;
  std::string token = RandomHex(32);
  ReplaceFile(root_ / "token", token + "\n", 0600);
  return token;
}

void Home::Announce(const std::string& address) const { ReplaceFile(root_ / "address", address); }

std::optional<std::string> Home::AnnouncedAddress() const {
  try {
    // The file outlives a killed coordinator, and a stranger could take over its address.
    if (File(root_ / "lock", O_RDWR).TryLock()) return std::nullopt;
    return ReadFile(root_ / "address");
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

}  // namespace quarry
