#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

namespace quarry {

// The operator may do all that the others may.
enum class Role { kOperator, kSubmitter, kWorker, kMonitor };

// Who may do what. Any thread may call it.
class Access {
 public:
  // `secrets`, if it exists, has the other roles' tokens. Submitters' recipes may name what lies
  // under `roots`.
  Access(const std::string& operator_token, const fs::path& secrets,
         const std::vector<fs::path>& roots);

  // From the value of an Authorization header. Nothing if the token is unknown.
  std::optional<Role> RoleOf(std::string_view authorization) const;

  // Whether the coordinator may read a file or a model folder for this role. No link may lead out.
  bool MayRead(Role role, const fs::path& path) const;

  // Counts one plan against submitters' rate. Throws Unavailable past it.
  void CountPlan(Role role);

 private:
  std::vector<std::pair<std::string, Role>> headers_;
  std::vector<fs::path> roots_;
  std::mutex mutex_;
  // When the plans so far will have been paid for.
  double paid_at_ = 0;
};

}  // namespace quarry
