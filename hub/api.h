#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "hub/client.h"
#include "hub/http.h"

namespace quarry {

// What the files of this folder share in talking to the Hub.

// A try failed, and HubApi::Retry will make another.
class PassingFault : public NetworkError {
 public:
  explicit PassingFault(const std::string& what, long status = 0, double pause = 0)
      : NetworkError(what), status(status), pause(pause) {}

  // Zero if there was no answer.
  long status;
  // The seconds that the server asked for.
  double pause;
};

// Threads may share one.
struct HubApi {
  // Its commit is not used.
  proto::HubRevision repository;
  std::optional<std::string> token;
  // Chooses the words of errors.
  bool writing = false;
  int attempts = 5;
  // A server that asks for more seconds than these is given up on.
  double longest_pause = 600;
  // As in HttpRequest, and also called during pauses.
  std::function<void()> tick;

  // The repository's address in the API, and on the site, followed by `rest`.
  std::string ApiUrl(const std::string& rest = "") const;
  std::string SiteUrl(const std::string& rest) const;
  std::string FileUrl(const std::string& commit, const std::string& name) const;

  // One try, with the token if the URL is the Hub's own. Throws PassingFault, or returns a success
  // or a refusal.
  HttpResponse Try(HttpRequest request) const;
  // The same without the token, for a signed URL.
  HttpResponse TrySigned(HttpRequest request) const;

  // Calls `attempt` until it throws no PassingFault; gives up with a plain NetworkError. Attempts
  // are not counted while `progressed` says that they get further.
  void Retry(const std::function<void()>& attempt,
             const std::function<bool()>& progressed = nullptr) const;
  void Pause(double seconds) const;

  // Try with Retry.
  HttpResponse Send(const HttpRequest& request) const;

  // An InputError unless the answer is a success.
  void Check(const HttpResponse& response) const;
  // The status and the server's own words, without the token or any URL's signature.
  std::string Describe(const HttpResponse& response) const;
  std::string Scrub(std::string words) const;

  // The body of a success.
  nlohmann::json Parse(const HttpResponse& response) const;
  nlohmann::json Json(const HttpRequest& request) const { return Parse(Send(request)); }
  // Visits the entries of all pages of a listing.
  void ForEach(std::string url, const std::function<void(const nlohmann::json&)>& visit) const;

  HubListing List(const std::string& commit) const;
};

HttpRequest PostJson(std::string url, const nlohmann::json& body);

// Never throws, even for text that is not UTF-8.
std::string Dump(const nlohmann::json& value, int indent = -1);

// The Hub may leave out any field. These give null, or no text, for one that is missing.
const nlohmann::json& Field(const nlohmann::json& value, const char* pointer);
std::string Text(const nlohmann::json& value, const char* pointer);

bool IsBadToken(const HttpResponse& response);

}  // namespace quarry
