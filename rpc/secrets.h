#pragma once

#include <span>
#include <string>

#include "base/file.h"

namespace quarry {

// The files of a cluster's folder of secrets. The certificate is its own authority.
inline constexpr const char* kCertificateFile = "ca.pem";
inline constexpr const char* kKeyFile = "key.pem";
inline constexpr const char* kWorkerTokenFile = "worker.token";
inline constexpr const char* kSubmitterTokenFile = "submitter.token";
inline constexpr const char* kMonitorTokenFile = "monitor.token";
// The operator writes this one; see proto/credentials.proto.
inline constexpr const char* kHubCredentialsFile = "hub.yaml";

// Writes the rest, for a coordinator that is reached by these DNS names or addresses. An InputError
// if the folder has any of them already.
void MakeSecrets(const fs::path& folder, std::span<const std::string> hosts);

// An InputError if the file is unreadable or blank.
std::string ReadSecret(const fs::path& path);

}  // namespace quarry
