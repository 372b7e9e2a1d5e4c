#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <exception>
#include <format>
#include <memory>

#include "base/text.h"

namespace quarry {
namespace {

constexpr long kConnectSeconds = 10;
constexpr long kStallSeconds = 60;
constexpr size_t kMaxBodyBytes = 256 << 20;

struct Transfer {
  const HttpRequest& request;
  CURL* curl;
  HttpResponse response;
  uint64_t received = 0;
  bool satisfied = false;
  std::exception_ptr error;
};

size_t Receive(char* data, size_t /*one*/, size_t size, void* pointer) {
  Transfer& transfer = *static_cast<Transfer*>(pointer);
  const HttpRequest& request = transfer.request;
  HttpResponse& response = transfer.response;
  curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &response.status);
  try {
    if (!response.ok() || !request.sink) {
      if (response.body.size() > kMaxBodyBytes) throw std::runtime_error("the answer is too long");
      response.body.append(data, size);
      return size;
    }
    const uint64_t start = response.status == 206 && request.range ? request.range->first : 0;
    transfer.satisfied = !request.sink(start + transfer.received, {data, size});
    transfer.received += size;
    return transfer.satisfied ? CURL_WRITEFUNC_ERROR : size;
  } catch (...) {
    // Exceptions must not pass through C.
    transfer.error = std::current_exception();
    return CURL_WRITEFUNC_ERROR;
  }
}

// One for each thread, so that requests reuse connections.
CURL* FreshHandle() {
  thread_local const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(),
                                                                   curl_easy_cleanup);
  curl_easy_reset(handle.get());
  return handle.get();
}

}  // namespace

std::string HttpResponse::Header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpResponse HttpGet(const HttpRequest& request) {
  CURL* curl = FreshHandle();
  Transfer transfer{request, curl};
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "quarry");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kStallSeconds);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Receive);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  // The variables that the Hub's Python client honours.
  for (const char* name : {"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (const auto bundle = GetEnv(name)) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle->c_str());
  }
  if (request.bearer_token) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request.bearer_token->c_str());
  }
  if (request.range) {
    const std::string range = std::format("{}-{}", request.range->first, request.range->second);
    curl_easy_setopt(curl, CURLOPT_RANGE, range.c_str());
  }

  const CURLcode code = curl_easy_perform(curl);
  if (transfer.error) std::rethrow_exception(transfer.error);
  if (code != CURLE_OK && !transfer.satisfied) throw NetworkError(curl_easy_strerror(code));
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &transfer.response.status);
  for (curl_header* header = nullptr;
       (header = curl_easy_nextheader(curl, CURLH_HEADER, -1, header)) != nullptr;) {
    transfer.response.headers[Lower(header->name)] = header->value;
  }
  return std::move(transfer.response);
}

std::string PercentEncode(std::string_view text) {
  if (text.empty()) return "";  // To libcurl, a length of zero means "up to the NUL".
  const std::unique_ptr<char, void (*)(void*)> encoded(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  return encoded.get();
}

}  // namespace quarry
