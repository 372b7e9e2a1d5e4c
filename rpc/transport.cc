#include "rpc/transport.h"

#include <absl/log/globals.h>

#include <regex>

#include "base/error.h"

namespace quarry {

bool IsUnixSocket(const std::string& address) {
  return address.starts_with("unix:") || address.starts_with("unix-abstract:");
}

void PrepareTransport(const std::string& address) {
  // gRPC would log what the callers report in their own words.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  static const std::regex kLoopback(R"((localhost|127(\.\d{1,3}){3}|\[::1\]):\d{1,5})");
  if (IsUnixSocket(address) || std::regex_match(address, kLoopback)) return;
  throw InputError(
      "'{}' is not a loopback address with a port, and connections are not encrypted; use one "
      "such as 127.0.0.1:7463",
      address);
}

}  // namespace quarry
