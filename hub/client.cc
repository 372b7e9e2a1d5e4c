#include "hub/client.h"

#include <strings.h>

#include <algorithm>

#include "base/digest.h"
#include "base/text.h"
#include "hub/api.h"
#include "hub/cache.h"

namespace quarry {
namespace {

// The Hub refuses to send very large files in one piece.
constexpr uint64_t kRangeBytes = 1 << 30;

}  // namespace

std::string HubEndpoint() {
  std::string endpoint = GetEnv("HF_ENDPOINT").value_or("https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  return endpoint;
}

std::optional<std::string> HubToken() {
  std::optional<std::string> token = GetEnv("HF_TOKEN");
  if (!token) token = GetEnv("HUGGING_FACE_HUB_TOKEN");
  const fs::path file = ExpandHome(GetEnv("HF_TOKEN_PATH").value_or(HubHome() / "token"));
  if (!token && fs::is_regular_file(file)) token = ReadFile(file);
  if (token && token->starts_with("\xEF\xBB\xBF")) token->erase(0, 3);
  if (!token || Trim(*token).empty()) return std::nullopt;
  return std::string(Trim(*token));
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
  HubApi hub{repository, HubToken()};
  if (!retry) hub.attempts = 1;
  const std::string url = hub.ApiUrl("/revision/" + PercentEncode(revision));
  std::string commit = Text(hub.Json({.url = url}), "/sha");
  if (!IsHex(commit, 40)) throw NetworkError(url + " did not name a commit");
  return commit;
}

HubListing ListFiles(const proto::HubRevision& revision) {
  return HubApi{revision, HubToken()}.List(revision.commit());
}

void ReadRange(const proto::HubRevision& revision, const std::string& name, uint64_t begin,
               uint64_t end, const std::function<void(std::string_view)>& sink,
               const std::function<void()>& tick) {
  const HubApi hub{.repository = revision, .token = HubToken(), .tick = tick};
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
      hub.Check(hub.Try({.url = hub.FileUrl(revision.commit(), name),
                         .range = std::pair(begin, std::min(end, begin + kRangeBytes) - 1),
                         .sink = take}));
      if (begin == start) throw PassingFault(name + " is shorter than listed");
    };
    hub.Retry(attempt, [&] { return begin > start; });
  }
}

}  // namespace quarry
