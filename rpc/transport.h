#pragma once

#include <string>

namespace quarry {

bool IsUnixSocket(const std::string& address);

// Whether nothing sent there leaves this machine, and so needs no TLS. An InputError unless it is
// HOST:PORT or a Unix socket.
bool IsLocal(const std::string& address);

// gRPC would log what the callers report in their own words.
void SilenceGrpc();

}  // namespace quarry
