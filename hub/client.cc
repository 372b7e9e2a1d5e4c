#include "hub/client.h"

#include <strings.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "base/digest.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "hub/cache.h"
#include "hub/http.h"

namespace quarry {
namespace {

using nlohmann::json;

constexpr int kAttempts = 5;
// The Hub refuses to send very large files in one piece.
constexpr uint64_t kRangeBytes = 1 << 30;

std::optional<std::string> Token() {
  std::optional<std::string> token = GetEnv("HF_TOKEN");
  if (!token) token = GetEnv("HUGGING_FACE_HUB_TOKEN");
  const fs::path file = ExpandHome(GetEnv("HF_TOKEN_PATH").value_or(HubHome() / "token"));
  if (!token && fs::is_regular_file(file)) token = ReadFile(file);
  if (!token || Trim(*token).empty()) return std::nullopt;
  return std::string(Trim(*token));
}

std::string ApiUrl(const proto::HubRevision& repository) {
  return std::format("{}/api/{}/{}", repository.endpoint(),
                     repository.dataset() ? "datasets" : "models", repository.id());
}

std::string FileUrl(const proto::HubRevision& revision, const std::string& name) {
  std::string url =
      std::format("{}/{}{}/resolve/{}", revision.endpoint(), revision.dataset() ? "datasets/" : "",
                  revision.id(), revision.commit());
  for (const fs::path& part : fs::path(name)) url += "/" + PercentEncode(part.string());
  return url;
}

[[noreturn]] void Refuse(const HttpResponse& response, const std::string& id) {
  const std::string code = response.Header("x-error-code");
  if (code == "RevisionNotFound") {
    throw InputError("{} has no such revision; check the name after the @", id);
  }
  if (code == "GatedRepo") {
    throw InputError("{} is gated; ask for access on its Hub page, and set HF_TOKEN", id);
  }
  if (code == "EntryNotFound") throw InputError("a file that {} lists is missing there", id);
  const std::string detail = response.Header("x-error-message");
  throw InputError(
      "{} is not a folder here, and the Hub does not offer it (HTTP {}{}); check the name, and set "
      "HF_TOKEN if it is private, or HF_HUB_OFFLINE=1 to use a cached copy",
      id, response.status, detail.empty() ? "" : ": " + detail);
}

// One try.
HttpResponse Get(const proto::HubRevision& repository, HttpRequest request) {
  if (HubOffline()) {
    throw InputError("{} is not all in the Hub cache; unset HF_HUB_OFFLINE to download it",
                     repository.id());
  }
  // Links to further pages come from the server, and could name any host.
  if (request.url.starts_with(repository.endpoint() + "/")) request.bearer_token = Token();
  HttpResponse response = HttpGet(request);
  if (response.status == 408 || response.status == 429 || response.status >= 500) {
    throw NetworkError(std::format("HTTP {}", response.status));
  }
  if (!response.ok()) Refuse(response, repository.id());
  return response;
}

// Calls `attempt` until it returns. `progressed` tells whether a failed one got any further.
void Retry(const proto::HubRevision& repository, int attempts, const std::function<void()>& attempt,
           const std::function<bool()>& progressed = nullptr) {
  for (int failures = 0;;) {
    try {
      return attempt();
    } catch (const NetworkError& error) {
      failures = progressed && progressed() ? 0 : failures + 1;
      if (failures == attempts || !Sleep(std::chrono::milliseconds(250 << failures))) {
        throw NetworkError(std::format("cannot get {} from {}: {}", repository.id(),
                                       repository.endpoint(), error.what()));
      }
    }
  }
}

HttpResponse GetPage(const proto::HubRevision& repository, const std::string& url, int attempts) {
  HttpResponse response;
  Retry(repository, attempts, [&] { response = Get(repository, {.url = url}); });
  return response;
}

std::string NextPage(const HttpResponse& response) {
  static const std::regex kNext(R"re(<([^>]+)>;\s*rel="next")re");
  const std::string link = response.Header("link");
  std::smatch match;
  return std::regex_search(link, match, kNext) ? match.str(1) : "";
}

}  // namespace

std::string HubEndpoint() {
  std::string endpoint = GetEnv("HF_ENDPOINT").value_or("https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  return endpoint;
}

bool HubOffline() {
  const std::string value = GetEnv("HF_HUB_OFFLINE").value_or("");
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"},
                             [&](const char* yes) { return strcasecmp(value.c_str(), yes) == 0; });
}

bool IsSafePath(const std::string& path) {
  const fs::path parts = path;
  return !path.empty() && parts.is_relative() &&
         std::ranges::none_of(parts, [](const fs::path& part) { return part == ".."; });
}

std::string ResolveRevision(const proto::HubRevision& repository, const std::string& revision,
                            bool retry) {
  const std::string url = ApiUrl(repository) + "/revision/" + PercentEncode(revision);
  const json info =
      json::parse(GetPage(repository, url, retry ? kAttempts : 1).body, nullptr, false);
  std::string commit = info.is_object() ? info.value("sha", "") : "";
  if (!IsHex(commit, 40)) throw NetworkError(url + " did not name a commit");
  return commit;
}

HubListing ListFiles(const proto::HubRevision& revision) {
  HubListing files;
  std::string url = std::format("{}/tree/{}?recursive=true", ApiUrl(revision), revision.commit());
  while (!url.empty()) {
    const HttpResponse page = GetPage(revision, url, kAttempts);
    for (const json& entry : json::parse(page.body)) {
      if (entry.at("type") != "file") continue;
      const std::string path = entry.at("path");
      HubFile file{entry.at("size"), entry.at("oid")};
      if (entry.contains("lfs") && entry["lfs"].is_object()) file.sha256 = entry["lfs"].at("oid");
      if (file.sha256.starts_with('*')) {
        Refuse({.headers = {{"x-error-code", "GatedRepo"}}}, revision.id());
      }
      if (!IsSafePath(path) || !IsHex(file.digest(), file.sha256.empty() ? 40 : 64)) {
        throw InputError("{} lists a file with an unsafe name or digest: {}", revision.id(), path);
      }
      files[path] = file;
    }
    url = NextPage(page);
  }
  return files;
}

void ReadRange(const proto::HubRevision& revision, const std::string& name, uint64_t begin,
               uint64_t end, const std::function<void(std::string_view)>& sink) {
  const auto take = [&](uint64_t offset, std::string_view bytes) {
    // A server that ignores the range starts from byte 0, and goes on past the end.
    if (offset + bytes.size() <= begin) return true;
    const std::string_view wanted = bytes.substr(begin - offset, end - begin);
    sink(wanted);
    begin += wanted.size();
    return offset + bytes.size() <= end;
  };
  while (begin < end) {
    uint64_t start = 0;
    const auto attempt = [&] {
      start = begin;
      if (begin == end) return;
      Get(revision, {.url = FileUrl(revision, name),
                     .range = std::pair(begin, std::min(end, begin + kRangeBytes) - 1),
                     .sink = take});
      if (begin == start) throw NetworkError(name + " is shorter than listed");
    };
    Retry(revision, kAttempts, attempt, [&] { return begin > start; });
  }
}

}  // namespace quarry
