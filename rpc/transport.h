#pragma once

#include <string>

namespace quarry {

bool IsUnixSocket(const std::string& address);

// Call before serving or dialling `address`. Connections are not encrypted, so anything but
// loopback or a Unix socket is an InputError.
void PrepareTransport(const std::string& address);

}  // namespace quarry
