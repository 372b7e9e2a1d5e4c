#include "hub/destination.h"

#include <algorithm>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "hub/access.h"

namespace quarry {
namespace {

using nlohmann::json;

constexpr int kManifestFormat = 1;
constexpr uint64_t kMaxManifestBytes = 8 << 20;

Manifest ParseManifest(const std::string& text) {
  const json root = json::parse(text, nullptr, false);
  if (Field(root, "/format") != kManifestFormat) return {};
  Manifest manifest{Text(root, "/identity"), Text(root, "/subject")};
  for (const auto& [path, file] : Field(root, "/files").items()) {
    manifest.files[path] = {.git_id = Text(file, "/git_id"), .sha256 = Text(file, "/sha256")};
  }
  return manifest;
}

bool Lists(const HubListing& files, const std::string& path, const HubFile& file) {
  const auto found = files.find(path);
  if (found == files.end()) return false;
  const HubFile& listed = found->second;
  return listed.sha256.empty() ? listed.git_id == file.git_id : listed.sha256 == file.sha256;
}

std::string CheckedCommit(std::string commit, const HubApi& hub) {
  if (!IsHex(commit, 40)) throw NetworkError(hub.ApiUrl() + " did not name a commit");
  return commit;
}

}  // namespace

std::string Manifest::Serialize() const {
  json root = {{"format", kManifestFormat}, {"identity", identity}, {"subject", subject}};
  root["files"] = json::object();
  for (const auto& [path, file] : files) {
    json& entry = root["files"][path] = {{"size", file.size}, {"sha256", file.sha256}};
    if (!file.git_id.empty()) entry["git_id"] = file.git_id;
  }
  return Dump(root, 2) + "\n";
}

bool Snapshot::Has(const HubListing& wanted) const {
  return std::ranges::all_of(wanted, [&](const auto& file) {
    return IsAttributes(file.first) || Lists(files, file.first, file.second);
  });
}

Destination::Destination(HubTarget target, HubApi hub)
    : target_(std::move(target)), hub_(std::move(hub)) {
  CheckRepositoryId(target_.id);
  if (!IsBranchName(target_.branch)) throw InputError("'{}' cannot name a branch", target_.branch);
  if (target_.token.empty()) {
    throw InputError("publishing to {} needs a token that may write; set HF_TOKEN", target_.id);
  }
  while (target_.endpoint.ends_with('/')) target_.endpoint.pop_back();
  hub_.repository.set_endpoint(target_.endpoint);
  hub_.repository.set_id(target_.id);
  hub_.repository.set_dataset(target_.dataset);
  hub_.token = target_.token;
  hub_.writing = true;
}

bool Destination::Find() {
  const HttpResponse response = hub_.Send({.url = hub_.ApiUrl()});
  if (response.status == 404) return false;
  const json info = hub_.Parse(response);
  const std::string id = Text(info, "/id");
  if (Lower(id) != Lower(target_.id)) {
    throw InputError("{} has moved to {}; publish there, or under a new name", target_.id, id);
  }
  hub_.repository.set_id(id);
  if (target_.is_private && Field(info, "/private") != true) {
    throw InputError("{} is public; make it private on the Hub, or set publish.private: false", id);
  }
  return true;
}

void Destination::Create() {
  const size_t slash = target_.id.find('/');
  const HttpRequest request = PostJson(target_.endpoint + "/api/repos/create",
                                       {{"organization", target_.id.substr(0, slash)},
                                        {"name", target_.id.substr(slash + 1)},
                                        {"type", target_.dataset ? "dataset" : "model"},
                                        {"visibility", target_.is_private ? "private" : "public"}});
  bool made = false;
  hub_.Retry([&] {
    const HttpResponse response = hub_.Try(request);
    made |= response.ok();
    // Whatever the answer, an earlier try or another process may have made it.
    if (Find()) return;
    const bool busy = response.body.contains("conflicting operation");
    if (!made && !busy) hub_.Check(response);
    throw PassingFault("the new repository does not appear");
  });
}

std::optional<std::string> Destination::Head() const {
  const json refs = hub_.Json({.url = hub_.ApiUrl("/refs")});
  for (const json& branch : Field(refs, "/branches")) {
    if (Text(branch, "/name") == target_.branch) {
      return CheckedCommit(Text(branch, "/targetCommit"), hub_);
    }
  }
  return std::nullopt;
}

std::string Destination::FirstCommit() const {
  std::string oldest;
  hub_.ForEach(hub_.ApiUrl("/commits/main"),
               [&](const json& commit) { oldest = Text(commit, "/id"); });
  return CheckedCommit(oldest, hub_);
}

void Destination::CreateBranch(const std::string& start) const {
  const HttpResponse response = hub_.Send(PostJson(
      hub_.ApiUrl("/branch/" + PercentEncode(target_.branch)), {{"startingPoint", start}}));
  if (response.status != 409) hub_.Check(response);
}

Snapshot Destination::Read(const std::string& commit) const {
  Snapshot snapshot{commit};
  snapshot.files = hub_.List(commit);
  const auto manifest = snapshot.files.find(kManifestPath);
  if (manifest != snapshot.files.end() && manifest->second.size <= kMaxManifestBytes) {
    const HttpResponse response = hub_.Send({.url = hub_.FileUrl(commit, kManifestPath)});
    hub_.Check(response);
    snapshot.manifest = ParseManifest(response.body);
  }
  return snapshot;
}

std::vector<std::string> Destination::OthersFiles(const Snapshot& snapshot) const {
  const Manifest& manifest = snapshot.manifest;
  const bool ours = !manifest.files.empty() && manifest.subject == target_.subject;
  const auto is_ours = [&](const std::string& path) {
    const auto found = manifest.files.find(path);
    return found == manifest.files.end() ? path == kManifestPath
                                         : Lists(snapshot.files, path, found->second);
  };
  std::vector<std::string> paths;
  for (const auto& [path, file] : snapshot.files) {
    if (!IsAttributes(path) && !(ours && is_ours(path))) paths.push_back(path);
  }
  return paths;
}

void Destination::CheckOthersFiles(const Snapshot& snapshot) const {
  std::vector<std::string> paths = OthersFiles(snapshot);
  if (target_.others != HubTarget::Others::kRefuse || paths.empty()) return;
  constexpr size_t kShown = 3;
  if (const size_t count = paths.size(); count > kShown) {
    paths.resize(kShown);
    paths.back() += std::format(" and {} more", count - kShown);
  }
  const std::string& subject = snapshot.manifest.subject;
  throw InputError(
      "{} holds {}; choose another repository or branch, or set publish.overwrite: true",
      target_.id,
      !subject.empty() && subject != target_.subject
          ? std::format("an upload of {}, not of {}", subject, target_.subject)
          : "files that Quarry did not put there, or that were edited since (" + Join(paths) + ")");
}

std::optional<std::string> Destination::FindPullRequest(
    const std::function<bool(const Snapshot&)>& matches) const {
  const std::string url = hub_.ApiUrl("/discussions?type=pull_request&status=open&author=" +
                                      PercentEncode(UserName(hub_)));
  for (size_t page = 0, seen = 0;; ++page) {
    const json listing = hub_.Json({.url = std::format("{}&p={}", url, page)});
    const json& open = Field(listing, "/discussions");
    for (const json& entry : open) {
      const std::string number = std::to_string(entry.at("num").get<uint64_t>());
      const json details = hub_.Json({.url = hub_.ApiUrl("/discussions/" + number)});
      if (Text(details, "/changes/base") != "refs/heads/" + target_.branch) continue;
      const json info = hub_.Json({.url = hub_.ApiUrl("/revision/refs%2Fpr%2F" + number)});
      if (matches(Read(CheckedCommit(Text(info, "/sha"), hub_)))) {
        return hub_.SiteUrl("/discussions/" + number);
      }
    }
    seen += open.size();
    if (open.empty() || seen >= listing.value("count", size_t{0})) return std::nullopt;
  }
}

bool IsBranchName(const std::string& name) {
  const std::string padded = "/" + name + "/";
  const auto has = [&](const char* part) { return padded.contains(part); };
  return std::ranges::none_of(std::array{"//", "/.", "..", "@{", ".lock/"}, has) &&
         std::ranges::none_of(name, [](unsigned char c) { return c <= ' ' || c == 127; }) &&
         name.find_first_of("~^:?*[\\") == std::string::npos && !name.ends_with('.') &&
         !name.starts_with('-') && !name.starts_with("refs/") && !IsHex(name, 40);
}

}  // namespace quarry
