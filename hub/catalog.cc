#include "hub/catalog.h"

#include <set>

#include "base/digest.h"
#include "base/error.h"
#include "hub/api.h"

namespace quarry {

using nlohmann::json;

std::vector<ListedModel> ListModels(const std::string& author) {
  // The Hub would list every model that it has.
  if (author.empty()) throw InputError("name an author on the Hub, such as Qwen");
  HubApi hub{.token = HubToken()};
  hub.repository.set_endpoint(HubEndpoint());
  hub.repository.set_id(author);
  const std::string url = std::format(
      "{}/api/models?author={}&sort=createdAt&limit=500&expand=sha&expand=createdAt&expand=gated"
      "&expand=tags&expand=safetensors",
      HubEndpoint(), PercentEncode(author));
  std::vector<ListedModel> models;
  // Pages shift when a model appears meanwhile.
  std::set<std::string> seen;
  hub.ForEach(url, [&](const json& entry) {
    ListedModel model{.revision = hub.repository, .created = Text(entry, "/createdAt")};
    model.revision.set_id(Text(entry, "/id"));
    model.revision.set_commit(Text(entry, "/sha"));
    // An empty repository has no commit.
    if (!IsSafePath(model.revision.id()) || !IsHex(model.revision.commit(), 40)) return;
    if (!seen.insert(model.revision.id()).second) return;
    const json& gated = Field(entry, "/gated");
    model.gated = gated.is_string() || gated == true;
    if (const json& total = Field(entry, "/safetensors/total"); total.is_number_unsigned()) {
      model.weights = total;
    }
    for (const json& tag : Field(entry, "/tags")) {
      if (tag.is_string()) model.tags.push_back(tag);
    }
    models.push_back(std::move(model));
  });
  return models;
}

bool MayDownload(const proto::HubRevision& repository) {
  const HubApi hub{repository, HubToken()};
  const HttpResponse response = hub.Send({.url = hub.ApiUrl("/auth-check")});
  const long status = response.status;
  if (IsBadToken(response) || (status != 401 && status != 403 && status != 404))
    hub.Check(response);
  return response.ok();
}

}  // namespace quarry
