#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <exception>
#include <format>
#include <memory>

#include "base/clock.h"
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
  uint64_t sent = 0;
  double ticked = 0;
  bool satisfied = false;
  std::exception_ptr error;
};

// Exceptions must not pass through C.
template <typename Result, typename Callback>
Result Guard(void* pointer, Result failed, const Callback& callback) {
  Transfer& transfer = *static_cast<Transfer*>(pointer);
  try {
    return callback(transfer);
  } catch (...) {
    transfer.error = std::current_exception();
    return failed;
  }
}

size_t Receive(char* data, size_t /*one*/, size_t size, void* pointer) {
  return Guard<size_t>(pointer, CURL_WRITEFUNC_ERROR, [&](Transfer& transfer) -> size_t {
    const HttpRequest& request = transfer.request;
    HttpResponse& response = transfer.response;
    curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &response.status);
    if (!response.ok() || !request.sink) {
      if (response.body.size() > kMaxBodyBytes) throw std::runtime_error("the answer is too long");
      response.body.append(data, size);
      return size;
    }
    const uint64_t start = response.status == 206 && request.range ? request.range->first : 0;
    transfer.satisfied = !request.sink(start + transfer.received, {data, size});
    transfer.received += size;
    return transfer.satisfied ? CURL_WRITEFUNC_ERROR : size;
  });
}

size_t Supply(char* buffer, size_t /*one*/, size_t size, void* pointer) {
  return Guard<size_t>(pointer, CURL_READFUNC_ABORT, [&](Transfer& transfer) {
    const size_t wanted = std::min<uint64_t>(size, transfer.request.source_bytes - transfer.sent);
    const size_t count = wanted == 0 ? 0 : transfer.request.source(transfer.sent, {buffer, wanted});
    transfer.sent += count;
    return count;
  });
}

// For when a connection that was kept open turns out to be closed.
int Rewind(void* pointer, curl_off_t offset, int origin) {
  if (offset != 0 || origin != SEEK_SET) return CURL_SEEKFUNC_FAIL;
  static_cast<Transfer*>(pointer)->sent = 0;
  return CURL_SEEKFUNC_OK;
}

int Tick(void* pointer, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return Guard(pointer, 1, [](Transfer& transfer) {
    if (NowSeconds() - transfer.ticked < 0.1) return 0;
    transfer.ticked = NowSeconds();
    transfer.request.tick();
    return 0;
  });
}

void SetBody(Transfer& transfer) {
  const HttpRequest& request = transfer.request;
  CURL* curl = transfer.curl;
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request.method.c_str());
  if (!request.repeatable) curl_easy_setopt(curl, CURLOPT_FRESH_CONNECT, 1L);
  if (!request.source) {
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE,
                     static_cast<curl_off_t>(request.body.size()));
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request.body.data());
    return;
  }
  curl_easy_setopt(curl, CURLOPT_UPLOAD, 1L);
  curl_easy_setopt(curl, CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request.source_bytes));
  curl_easy_setopt(curl, CURLOPT_UPLOAD_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl, CURLOPT_READFUNCTION, Supply);
  curl_easy_setopt(curl, CURLOPT_READDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_SEEKFUNCTION, Rewind);
  curl_easy_setopt(curl, CURLOPT_SEEKDATA, &transfer);
}

std::unique_ptr<curl_slist, void (*)(curl_slist*)> Headers(const HttpRequest& request) {
  // Without a value, this takes out the one that libcurl would add.
  curl_slist* list = curl_slist_append(nullptr, ("Content-Type: " + request.content_type).c_str());
  if (!request.accept.empty())
    list = curl_slist_append(list, ("Accept: " + request.accept).c_str());
  return {list, curl_slist_free_all};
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

HttpResponse HttpSend(const HttpRequest& request) {
  CURL* curl = FreshHandle();
  Transfer transfer{request, curl};
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "quarry");
  const auto headers = Headers(request);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kStallSeconds);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Receive);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  if (request.method == "GET") {
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  } else {
    SetBody(transfer);
  }
  if (request.tick) {
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, Tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  }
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
