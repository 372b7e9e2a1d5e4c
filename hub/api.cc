#include "hub/api.h"

#include <algorithm>
#include <random>
#include <regex>
#include <set>

#include "base/clock.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "base/text.h"

namespace quarry {
namespace {

using nlohmann::json;

// The first group of the first match. std::regex recurses, so long text is cut.
std::string Find(const std::string& text, const std::regex& pattern) {
  const std::string start = text.substr(0, 4096);
  std::smatch match;
  return std::regex_search(start, match, pattern) ? match.str(1) : "";
}

// A limit that is not used up says nothing of when to try again.
double AskedPause(const HttpResponse& response) {
  static const std::regex kReset(R"(\br=0\s*;\s*t=(\d{1,9}))");
  static const std::regex kSeconds(R"(^\s*(\d{1,9})\s*$)");
  std::string seconds = Find(response.Header("ratelimit"), kReset);
  if (seconds.empty()) seconds = Find(response.Header("retry-after"), kSeconds);
  // They are rounded down.
  return seconds.empty() ? 0 : std::stod(seconds) + 1;
}

// Of varying length, so that clients that collided part ways.
double Backoff(int failures) {
  std::random_device random;
  return std::min(8.0, 0.25 * (1 << failures)) * std::uniform_real_distribution(0.75, 1.25)(random);
}

std::string ServerWords(const HttpResponse& response) {
  static const std::regex kStorageCode("<Code>([^<]*)</Code>");
  const json body = json::parse(response.body, nullptr, false);
  std::vector<std::string> words;
  for (const json& error : Field(body, "/errors")) words.push_back(Text(error, "/message"));
  if (words.empty()) {
    for (const json& error : Field(body, "/error")) words.push_back(Text(error, ""));
  }
  for (const std::string& text : {Join(words, "; "), response.Header("x-error-message"),
                                  Text(body, "/message"), Find(response.body, kStorageCode)}) {
    if (!text.empty()) return text;
  }
  return "";
}

}  // namespace

std::string HubApi::ApiUrl(const std::string& rest) const {
  return std::format("{}/api/{}/{}{}", repository.endpoint(),
                     repository.dataset() ? "datasets" : "models", repository.id(), rest);
}

std::string HubApi::SiteUrl(const std::string& rest) const {
  return std::format("{}/{}{}{}", repository.endpoint(), repository.dataset() ? "datasets/" : "",
                     repository.id(), rest);
}

std::string HubApi::FileUrl(const std::string& commit, const std::string& name) const {
  std::string url = SiteUrl("/resolve/" + commit);
  for (const fs::path& part : fs::path(name)) url += "/" + PercentEncode(part.string());
  return url;
}

HttpResponse HubApi::Try(HttpRequest request) const {
  if (token && std::ranges::any_of(*token, [](char c) { return c <= ' ' || c > '~'; })) {
    throw InputError("the Hub token has blanks or odd characters in it; check HF_TOKEN");
  }
  // Many URLs come from the server, and could name any host.
  if (request.url.starts_with(repository.endpoint() + "/")) request.bearer_token = token;
  return TrySigned(std::move(request));
}

HttpResponse HubApi::TrySigned(HttpRequest request) const {
  if (HubOffline()) {
    if (writing) throw InputError("unset HF_HUB_OFFLINE to publish to {}", repository.id());
    throw InputError("{} is not all in the Hub cache; unset HF_HUB_OFFLINE to download it",
                     repository.id());
  }
  request.tick = tick;
  HttpResponse response;
  try {
    response = HttpSend(request);
  } catch (const NetworkError& error) {
    throw PassingFault(error.what());
  }
  const long status = response.status;
  // S3 reports a stalled upload as a bad request.
  const bool stalled = status == 400 && ServerWords(response) == "RequestTimeout";
  if (status == 408 || status == 429 || status >= 500 || stalled) {
    throw PassingFault(Describe(response), status, AskedPause(response));
  }
  return response;
}

void HubApi::Retry(const std::function<void()>& attempt,
                   const std::function<bool()>& progressed) const {
  for (int failures = 0;;) {
    try {
      return attempt();
    } catch (const PassingFault& fault) {
      failures = progressed && progressed() ? 0 : failures + 1;
      const bool too_long = fault.pause > longest_pause;
      if (failures == attempts || too_long) {
        throw NetworkError(std::format(
            "cannot {} {} {} {}: {}{}", writing ? "publish" : "get", repository.id(),
            writing ? "to" : "from", repository.endpoint(), fault.what(),
            too_long ? std::format("; try again in {:.0f} minutes", fault.pause / 60) : ""));
      }
      Pause(std::max(fault.pause, Backoff(failures)));
    }
  }
}

void HubApi::Pause(double seconds) const {
  for (const double end = NowSeconds() + seconds; NowSeconds() < end;) {
    if (tick) tick();
    if (!Sleep(std::chrono::milliseconds(50))) {
      throw NetworkError("interrupted while waiting for " + repository.endpoint());
    }
  }
}

HttpResponse HubApi::Send(const HttpRequest& request) const {
  HttpResponse response;
  Retry([&] { response = Try(request); });
  return response;
}

void HubApi::Check(const HttpResponse& response) const {
  if (response.ok()) return;
  const std::string& id = repository.id();
  if (writing) {
    throw InputError("the Hub refuses to publish to {} ({}){}", id, Describe(response),
                     response.status == 401   ? "; set HF_TOKEN to a valid token"
                     : response.status == 403 ? "; check that HF_TOKEN may write there"
                                              : "");
  }
  const std::string code = response.Header("x-error-code");
  if (code == "RevisionNotFound") {
    throw InputError("{} has no such revision; check the name after the @", id);
  }
  if (code == "GatedRepo") {
    throw InputError("{} is gated; ask for access on its Hub page, and set HF_TOKEN", id);
  }
  if (code == "EntryNotFound") throw InputError("a file that {} lists is missing there", id);
  if (IsBadToken(response)) {
    throw InputError("the Hub does not know the token that was sent for {}; check HF_TOKEN", id);
  }
  throw InputError(
      "{} is not a folder here, and the Hub does not offer it ({}); check the name, and set "
      "HF_TOKEN if it is private, or HF_HUB_OFFLINE=1 to use a cached copy",
      id, Describe(response));
}

std::string HubApi::Describe(const HttpResponse& response) const {
  const std::string words = Scrub(ServerWords(response));
  return std::format("HTTP {}{}{}", response.status, words.empty() ? "" : ": ", words);
}

std::string HubApi::Scrub(std::string words) const {
  static const std::regex kQuery(R"(\?\S*=\S*)");
  for (size_t at = 0; token && !token->empty() && (at = words.find(*token, at)) != words.npos;) {
    words.erase(at, token->size());
  }
  return std::regex_replace(words.substr(0, 500), kQuery, "");
}

json HubApi::Parse(const HttpResponse& response) const {
  Check(response);
  json body = json::parse(response.body, nullptr, false);
  if (!body.is_structured()) {
    throw NetworkError(repository.endpoint() + " did not answer as a Hub does; check HF_ENDPOINT");
  }
  return body;
}

void HubApi::ForEach(std::string url, const std::function<void(const json&)>& visit) const {
  static const std::regex kNext(R"re(<([^>]+)>;\s*rel="next")re");
  for (std::set<std::string> seen; !url.empty();) {
    if (!seen.insert(url).second) {
      throw NetworkError("the pages of a listing of " + repository.id() + " go in a circle");
    }
    const HttpResponse page = Send({.url = url});
    for (const json& entry : Parse(page)) visit(entry);
    url = Find(page.Header("link"), kNext);
  }
}

HubListing HubApi::List(const std::string& commit) const {
  HubListing files;
  ForEach(ApiUrl("/tree/" + commit + "?recursive=true"), [&](const json& entry) {
    if (entry.at("type") != "file") return;
    const std::string path = entry.at("path");
    const HubFile file{entry.at("size"), entry.at("oid"), Text(entry, "/lfs/oid")};
    if (file.sha256.starts_with('*')) {
      Check({.status = 403, .headers = {{"x-error-code", "GatedRepo"}}});
    }
    if (!IsSafePath(path) || !IsHex(file.digest(), file.sha256.empty() ? 40 : 64)) {
      throw InputError("{} lists a file with an unsafe name or digest: {}", repository.id(), path);
    }
    files[path] = file;
  });
  return files;
}

HttpRequest PostJson(std::string url, const json& body) {
  return {.url = std::move(url),
          .method = "POST",
          .content_type = "application/json",
          .body = Dump(body)};
}

std::string Dump(const json& value, int indent) {
  return value.dump(indent, ' ', false, json::error_handler_t::replace);
}

const json& Field(const json& value, const char* pointer) {
  static const json kNull;
  const json::json_pointer path(pointer);
  return value.contains(path) ? value.at(path) : kNull;
}

std::string Text(const json& value, const char* pointer) {
  const json& field = Field(value, pointer);
  return field.is_string() ? field.get<std::string>() : "";
}

bool IsBadToken(const HttpResponse& response) {
  return response.status == 401 && ServerWords(response).starts_with("Invalid credentials");
}

}  // namespace quarry
