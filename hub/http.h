#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace quarry {

// No answer came, or only part of one. Worth a retry.
class NetworkError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct HttpRequest {
  std::string url;
  // Never sent on to another scheme, host or port that a redirect names.
  std::optional<std::string> bearer_token;
  // The first and last byte wanted.
  std::optional<std::pair<uint64_t, uint64_t>> range;
  // If set, takes the body of a successful answer, with each piece's offset in the whole file
  // whether or not the server honoured the range. Returns whether it wants more.
  std::function<bool(uint64_t offset, std::string_view bytes)> sink;
};

struct HttpResponse {
  long status = 0;
  // Names in lower case.
  std::map<std::string, std::string> headers;
  std::string body;

  bool ok() const { return status / 100 == 2; }
  std::string Header(const std::string& name) const;
};

// Follows redirects. Throws NetworkError.
HttpResponse HttpGet(const HttpRequest& request);

std::string PercentEncode(std::string_view text);

}  // namespace quarry
