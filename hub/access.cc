#include "hub/access.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

namespace quarry {
namespace {

using nlohmann::json;

constexpr const char* kRole = "/auth/accessToken/role";
constexpr const char* kScopes = "/auth/accessToken/fineGrained/scoped";

// The Hub answers this only a few times in a row, and a run asks once for each output.
json WhoAmI(const HubApi& hub) {
  constexpr double kKeptSeconds = 60;
  static std::mutex mutex;
  static std::map<std::string, std::pair<double, json>> answers;
  const std::string key = hub.repository.endpoint() + " " + hub.token.value_or("");
  {
    const std::scoped_lock lock(mutex);
    std::erase_if(answers, [](const auto& kept) { return kept.second.first < NowSeconds(); });
    if (answers.contains(key)) return answers.at(key).second;
  }
  json answer = hub.Json({.url = hub.repository.endpoint() + "/api/whoami-v2"});
  const std::scoped_lock lock(mutex);
  answers[key] = {NowSeconds() + kKeptSeconds, answer};
  return answer;
}

bool Has(const json& permissions, const char* permission) {
  return std::ranges::any_of(permissions, [&](const json& given) { return given == permission; });
}

// Whether a scope of a fine-grained token is about `name`. Some name nobody.
bool Covers(const json& scope, const std::string& name) {
  const std::string entity = Text(scope, "/entity/name");
  return entity.empty() || Lower(entity) == Lower(name);
}

std::string Owner(const HubApi& hub) {
  return hub.repository.id().substr(0, hub.repository.id().find('/'));
}

void CheckRole(const HubApi& hub, const json& me) {
  if (Text(me, kRole) == "read") {
    throw InputError("HF_TOKEN may only read; publishing to {} needs a token that may write",
                     hub.repository.id());
  }
}

}  // namespace

std::string UserName(const HubApi& hub) { return Text(WhoAmI(hub), "/name"); }

void CheckMayCreate(const HubApi& hub) {
  const json me = WhoAmI(hub);
  const std::string owner = Owner(hub);
  const std::string user = Text(me, "/name");
  CheckRole(hub, me);
  const bool scoped = Text(me, kRole) == "fineGrained";
  if (scoped && std::ranges::none_of(Field(me, kScopes), [&](const json& scope) {
        const json& permissions = Field(scope, "/permissions");
        return Covers(scope, owner) &&
               (Has(permissions, "repo.write") || Has(permissions, "repo.contribute.write"));
      })) {
    throw InputError(
        "HF_TOKEN may not create {}; give the token write access to the repositories of {}",
        hub.repository.id(), owner);
  }
  if (Lower(user) == Lower(owner)) return;
  for (const json& org : Field(me, "/orgs")) {
    if (Lower(Text(org, "/name")) != Lower(owner)) continue;
    const std::string role = Text(org, "/roleInOrg");
    if (role != "read" && role != "no_access") return;
    throw InputError("{} may not create {} with the role '{}' in {}; ask for the write role", user,
                     hub.repository.id(), role, owner);
  }
  if (!scoped && Text(me, "/type") == "user") {
    throw InputError("{} may not create {}, being no member of {}; check the name, or use {}/...",
                     user, hub.repository.id(), owner, user);
  }
}

void CheckMayWrite(const HubApi& hub) {
  const HttpResponse response = hub.Send({.url = hub.ApiUrl("/auth-check/write")});
  if (response.status == 403) CheckRole(hub, WhoAmI(hub));
  hub.Check(response);
}

void CheckMayPropose(const HubApi& hub) {
  const json me = WhoAmI(hub);
  CheckRole(hub, me);
  const auto proposes = [&](const json& scope) {
    return (Covers(scope, Owner(hub)) || Covers(scope, hub.repository.id())) &&
           Has(Field(scope, "/permissions"), "discussion.write");
  };
  if (Text(me, kRole) == "fineGrained" && std::ranges::none_of(Field(me, kScopes), proposes) &&
      !Has(Field(me, "/auth/accessToken/fineGrained/global"), "discussion.write")) {
    CheckMayWrite(hub);
  }
}

}  // namespace quarry
