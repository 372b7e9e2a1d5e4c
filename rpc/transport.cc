#include "rpc/transport.h"

#include <absl/log/globals.h>

#include <regex>

#include "base/error.h"

namespace quarry {

bool IsUnixSocket(const std::string& address) {
  return address.starts_with("unix:") || address.starts_with("unix-abstract:");
}

bool IsLocal(const std::string& address) {
  if (IsUnixSocket(address)) return true;
  static const std::regex kAddress(R"(([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5})");
  static const std::regex kLoopback(R"((localhost|127(\.\d{1,3}){3}|\[::1\]):\d+)");
  if (address.size() > 300 || !std::regex_match(address, kAddress)) {
    throw InputError("'{}' is not a host with a port; write it as 127.0.0.1:7463 is", address);
  }
  return std::regex_match(address, kLoopback);
}

void SilenceGrpc() { absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal); }

}  // namespace quarry
