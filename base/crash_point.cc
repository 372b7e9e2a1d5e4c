#include "base/crash_point.h"

#include <fcntl.h>

#include <atomic>
#include <csignal>

#include "base/text.h"

namespace quarry {

void CrashPoint(std::string_view name) {
  static const std::string kSetting = GetEnv("QUARRY_CRASH_AT").value_or("");
  static std::atomic<int> passes = 0;
  if (!kSetting.starts_with(name) || kSetting[name.size()] != ':') return;
  const std::string rest = kSetting.substr(name.size() + 1);
  if (++passes != std::stoi(rest)) return;
  if (open(rest.substr(rest.find(':') + 1).c_str(), O_CREAT | O_EXCL, 0600) >= 0) raise(SIGKILL);
}

}  // namespace quarry
