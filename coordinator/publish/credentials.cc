#include "coordinator/publish/credentials.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "hub/client.h"
#include "recipe/recipe.h"
#include "rpc/secrets.h"

namespace quarry {
namespace {

std::string Owner(const std::string& repo) { return Lower(repo.substr(0, repo.find('/'))); }

std::vector<std::string> Owners(const proto::Publish& target) {
  std::set<std::string> owners = {Owner(target.repo())};
  if (target.has_failed_logs()) owners.insert(Owner(target.failed_logs()));
  return {owners.begin(), owners.end()};
}

bool Covers(const proto::Credential& credential, const proto::Publish& target) {
  return std::ranges::all_of(Owners(target), [&](const std::string& owner) {
    return std::ranges::count(credential.namespaces(), owner, Lower) > 0;
  });
}

}  // namespace

Credentials::Credentials(const fs::path& file) {
  if (fs::exists(file)) named_ = LoadCredentials(file);
  std::set<std::string> names;
  for (const proto::Credential& own : named_.credentials()) {
    if (own.token().empty() || own.namespaces().empty() || !names.insert(own.name()).second) {
      throw InputError("{}: credential '{}' needs a name of its own, a 'token' and 'namespaces'",
                       file.string(), own.name());
    }
  }
}

void Credentials::Choose(proto::Publish& target, bool is_operator) const {
  if (target.has_credential() || target.repo().empty()) return;
  const auto covers = [&](const proto::Credential& own) { return Covers(own, target); };
  if (const auto found = std::ranges::find_if(named_.credentials(), covers);
      found != named_.credentials().end()) {
    target.set_credential(found->name());
  } else if (!is_operator) {
    throw InputError(
        "the coordinator has no credential that may publish to {}; ask its operator to add one to "
        "{}",
        Join(Owners(target), " and "), kHubCredentialsFile);
  }
}

std::string Credentials::Token(const proto::Publish& target) const {
  if (!target.has_credential()) {
    if (const std::optional<std::string> token = HubToken()) return *token;
    throw InputError(
        "publishing needs a Hub token that may write; set HF_TOKEN where the coordinator or "
        "`quarry run` starts");
  }
  const auto found =
      std::ranges::find(named_.credentials(), target.credential(), &proto::Credential::name);
  if (found == named_.credentials().end()) {
    throw InputError(
        "the coordinator's {} has no credential '{}'; name another, or leave publish.credential "
        "out",
        kHubCredentialsFile, target.credential());
  }
  if (!Covers(*found, target)) {
    throw InputError("credential '{}' may publish only to {}, and not to {}", found->name(),
                     Join(std::vector(found->namespaces().begin(), found->namespaces().end())),
                     Join(Owners(target), " and "));
  }
  return found->token();
}

std::vector<std::string> Credentials::AllTokens() const {
  std::vector<std::string> tokens;
  if (const std::optional<std::string> token = HubToken()) tokens.push_back(*token);
  for (const proto::Credential& own : named_.credentials()) tokens.push_back(own.token());
  return tokens;
}

}  // namespace quarry
