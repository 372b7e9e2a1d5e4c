#include "coordinator/access.h"

#include <openssl/crypto.h>

#include <algorithm>

#include "base/clock.h"
#include "base/error.h"
#include "rpc/secrets.h"

namespace quarry {

Access::Access(const std::string& operator_token, const fs::path& secrets,
               const std::vector<fs::path>& roots) {
  // The lesser role comes first, in case two share a token.
  for (const auto& [file, role] : {std::pair(kMonitorTokenFile, Role::kMonitor),
                                   {kWorkerTokenFile, Role::kWorker},
                                   {kSubmitterTokenFile, Role::kSubmitter}}) {
    if (!secrets.empty() && fs::exists(secrets / file))
      headers_.emplace_back("Bearer " + ReadSecret(secrets / file), role);
  }
  headers_.emplace_back("Bearer " + operator_token, Role::kOperator);
  for (const fs::path& root : roots) {
    if (!fs::is_directory(root)) throw InputError("--allow-path {} is not a folder", root.string());
    roots_.push_back(fs::canonical(root));
  }
}

std::optional<Role> Access::RoleOf(std::string_view authorization) const {
  for (const auto& [header, role] : headers_) {
    if (authorization.size() == header.size() &&
        CRYPTO_memcmp(authorization.data(), header.data(), header.size()) == 0)
      return role;
  }
  return std::nullopt;
}

bool Access::MayRead(Role role, const fs::path& path) const {
  if (role == Role::kOperator) return true;
  const auto is_inside = [&](const fs::path& own) {
    std::error_code error;
    const fs::path real = fs::weakly_canonical(own, error);
    return !error && std::ranges::any_of(roots_, [&](const fs::path& root) {
      return std::ranges::mismatch(root, real).in1 == root.end();
    });
  };
  if (!path.is_absolute() || !is_inside(path)) return false;
  if (!fs::is_directory(path)) return true;
  // As deep as a model's files are looked for.
  for (fs::recursive_directory_iterator it(path, fs::directory_options::skip_permission_denied);
       it != fs::recursive_directory_iterator(); ++it) {
    if (it.depth() > 0) it.disable_recursion_pending();
    if (it->is_symlink() && !is_inside(*it)) return false;
  }
  return true;
}

void Access::CountPlan(Role role) {
  constexpr double kBurst = 60;
  if (role == Role::kOperator) return;
  const std::scoped_lock lock(mutex_);
  const double now = NowSeconds();
  if (paid_at_ > now + kBurst)
    throw Unavailable("submitters may start one run a second; try again");
  paid_at_ = std::max(paid_at_, now) + 1;
}

}  // namespace quarry
