#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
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
  std::string method = "GET";
  std::string content_type;
  std::string body;
  std::string accept;
  // If set, gives a body of `source_bytes` instead: fills some of `buffer` and returns how much.
  // Offsets follow one another, but may start again from zero.
  std::function<size_t(uint64_t offset, std::span<char> buffer)> source;
  uint64_t source_bytes = 0;
  // libcurl repeats a request by itself if a reused connection closes without an answer. So one
  // with a body gets a new connection, unless it says that a repeat does no harm.
  bool repeatable = false;
  // Never sent on to another scheme, host or port that a redirect names.
  std::optional<std::string> bearer_token;
  // The first and last byte wanted.
  std::optional<std::pair<uint64_t, uint64_t>> range;
  // If set, takes the body of a successful answer, with each piece's offset in the whole file
  // whether or not the server honoured the range. Returns whether it wants more.
  std::function<bool(uint64_t offset, std::string_view bytes)> sink;
  // If set, is called at least once a second, and stops the request by throwing.
  std::function<void()> tick;
};

struct HttpResponse {
  long status = 0;
  // Names in lower case.
  std::map<std::string, std::string> headers;
  std::string body;

  bool ok() const { return status / 100 == 2; }
  std::string Header(const std::string& name) const;
};

// One try. Only a GET follows redirects. Throws NetworkError, whose message never holds the URL.
HttpResponse HttpSend(const HttpRequest& request);

std::string PercentEncode(std::string_view text);

}  // namespace quarry
