#include "hub/publish.h"

#include <openssl/evp.h>

#include <algorithm>
#include <atomic>
#include <regex>
#include <set>

#include "base/crash_point.h"
#include "base/error.h"
#include "hub/access.h"
#include "hub/destination.h"
#include "hub/digest_memo.h"
#include "hub/lfs.h"

namespace quarry {
namespace {

using nlohmann::json;
using Others = HubTarget::Others;

constexpr size_t kFilesInOneQuestion = 256;
constexpr uint64_t kSampleBytes = 512;

std::string Base64(const std::string& bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  return text;
}

std::string ReadStart(const UploadFile& file, uint64_t count) {
  std::string bytes;
  while (bytes.size() < std::min(count, file.size)) bytes += ReadSome(file, bytes.size());
  return bytes.substr(0, count);
}

std::string Line(const char* key, const json& value) {
  return Dump({{"key", key}, {"value", value}}) + "\n";
}

void CheckPaths(const HubUpload& upload) {
  std::set<std::string> paths = {kManifestPath};
  const auto is_odd = [](const fs::path& part) {
    return part.empty() || part == "." || part == ".git" || part == ".cache";
  };
  for (const UploadFile& file : upload.files) {
    if (!IsSafePath(file.path) || std::ranges::any_of(fs::path(file.path), is_odd) ||
        !paths.insert(file.path).second) {
      throw InputError("an upload cannot have a file, or a second file, named '{}'", file.path);
    }
  }
  if (upload.files.empty()) throw InputError("an upload needs at least one file");
}

// One upload on its way.
class Publication {
 public:
  Publication(const HubTarget& target, const HubUpload& upload, fs::path state,
              const std::function<void(double)>& progress)
      : target_(target),
        upload_(upload),
        state_(std::move(state)),
        progress_(progress),
        // The Hub counts commits by the hour.
        destination_(
            target,
            {.attempts = 7, .longest_pause = 3700, .tick = [this] { progress_(fraction_); }}),
        hub_(destination_.hub()),
        manifest_{upload.identity, target.subject} {}

  std::string Run() {
    CheckPaths(upload_);
    std::optional<std::string> url = Prepare();
    if (!url) {
      Stage(upload_.files);
      if (HasManifest()) Stage({InlineFile(kManifestPath, manifest_.Serialize())});
      url = Commit();
    }
    fs::remove(AskedNote());
    progress_(1);
    return *url;
  }

 private:
  bool HasManifest() const { return target_.others != Others::kKeep; }

  // Makes the repository and the branch, once nothing speaks against the upload. Returns its URL if
  // it is there already.
  std::optional<std::string> Prepare() {
    const bool exists = destination_.Find();
    std::optional<std::string> head = exists ? destination_.Head() : std::nullopt;
    if (head) {
      if (auto url = Look(*head)) return url;
    }
    CheckCard();
    if (!exists) {
      destination_.Create();
      head = destination_.Head();
    }
    if (!head) {
      const std::string start = destination_.FirstCommit();
      destination_.CheckOthersFiles(destination_.Read(start));
      destination_.CreateBranch(start);
    }
    return std::nullopt;
  }

  void CheckCard() const {
    const auto card = std::ranges::find(upload_.files, "README.md", &UploadFile::path);
    if (card == upload_.files.end()) return;
    const HttpResponse response =
        hub_.Send(PostJson(hub_.repository.endpoint() + "/api/validate-yaml",
                           {{"content", ReadStart(*card, card->size)},
                            {"repoType", target_.dataset ? "dataset" : "model"}}));
    if (response.status == 400) {
      throw InputError("the Hub refuses the card of {} ({})", target_.id, hub_.Describe(response));
    }
  }

  bool IsThere(const Snapshot& snapshot) const {
    if (!manifest_.files.empty() && !HasManifest()) return snapshot.Has(manifest_.files);
    const Manifest& found = snapshot.manifest;
    return HasManifest() && found.identity == upload_.identity &&
           found.subject == target_.subject && snapshot.Has(found.files) &&
           (target_.others != Others::kRemove || destination_.OthersFiles(snapshot).empty());
  }

  std::optional<std::string> FindPullRequest() const {
    return destination_.FindPullRequest(
        [&](const Snapshot& proposed) { return IsThere(proposed); });
  }

  // Takes `head` as the commit's parent. Returns the upload's URL if it is there already.
  std::optional<std::string> Look(const std::string& head) {
    if (head != parent_.commit) parent_ = destination_.Read(head);
    if (IsThere(parent_)) return hub_.SiteUrl("/commit/" + head);
    if (target_.pull_request) {
      if (auto url = FindPullRequest()) return url;
    }
    destination_.CheckOthersFiles(parent_);
    return std::nullopt;
  }

  std::string BranchUrl(const std::string& action) const {
    return hub_.ApiUrl(std::format("/{}/{}{}", action, PercentEncode(target_.branch),
                                   target_.pull_request ? "?create_pr=1" : ""));
  }

  // The Hub decides which files go into LFS.
  std::set<std::string> LargePaths(const std::vector<UploadFile>& files) const {
    std::set<std::string> large;
    for (size_t first = 0; first < files.size(); first += kFilesInOneQuestion) {
      json asked;
      for (size_t i = first; i < std::min(files.size(), first + kFilesInOneQuestion); ++i) {
        asked.push_back({{"path", files[i].path},
                         {"size", files[i].size},
                         {"sample", Base64(ReadStart(files[i], kSampleBytes))}});
      }
      const json answer = hub_.Json(PostJson(BranchUrl("preupload"), {{"files", asked}}));
      if (Field(answer, "/files").size() != asked.size()) {
        throw NetworkError("the Hub did not say how to send every file to " + target_.id);
      }
      for (const json& file : Field(answer, "/files")) {
        const std::string path = Text(file, "/path");
        if (Field(file, "/shouldIgnore") == true) {
          throw InputError("the .gitignore of {} keeps {} out; edit or remove it", target_.id,
                           path);
        }
        if (Text(file, "/uploadMode") != "regular") large.insert(path);
      }
    }
    return large;
  }

  // Sends the large files, and adds all to the manifest and to the commit's lines.
  void Stage(std::vector<UploadFile> files) {
    const std::set<std::string> large_paths = LargePaths(files);
    std::vector<UploadFile*> large;
    for (UploadFile& file : files) {
      if (file.size > 0 && large_paths.contains(file.path)) {
        large.push_back(&file);
        continue;
      }
      const std::string content = ReadStart(file, file.size);
      if (file.check) file.check();
      const std::string sha256 = Hasher().Update(content).Finish();
      if (!file.sha256.empty() && file.sha256 != sha256) throw FileChanged(file);
      manifest_.files[file.path] = {file.size, GitHasher(file.size).Update(content).Finish(),
                                    sha256};
      additions_ +=
          Line("file", {{"path", file.path}, {"encoding", "base64"}, {"content", Base64(content)}});
    }
    StoreLargeFiles(hub_, target_.pull_request ? "" : target_.branch, large, state_,
                    [&](double fraction) { progress_(std::max<double>(fraction_, fraction)); });
    fraction_ = 1;
    for (const UploadFile* file : large) {
      manifest_.files[file->path] = {.size = file->size, .sha256 = file->sha256};
      additions_ += Line(
          "lfsFile",
          {{"path", file->path}, {"algo", "sha256"}, {"oid", file->sha256}, {"size", file->size}});
    }
  }

  // Exists while a pull request has been asked for, and nobody knows what came of it.
  fs::path AskedNote() const {
    const std::string key = Dump({hub_.ApiUrl(), target_.branch, upload_.identity});
    return state_ / (Hasher().Update(key).Finish() + ".asked");
  }

  std::optional<std::string> AwaitPullRequest() const {
    for (double pause = 0.25; fs::exists(AskedNote()); pause = std::min(2 * pause, 10.0)) {
      if (FileAge(AskedNote()) > target_.settle_seconds) break;
      if (auto url = FindPullRequest()) return url;
      hub_.Pause(pause);
    }
    return std::nullopt;
  }

  // A commit names its parent. So of two tries at most one lands on a branch, however late, and the
  // look before the next one finds it.
  std::string Commit() {
    std::optional<std::string> url;
    std::string last_parent;
    const auto attempt = [&] {
      last_parent = parent_.commit;
      url = AwaitPullRequest();
      if (url) return;
      // Hours may have passed since the last look.
      const auto head = destination_.Find() ? destination_.Head() : std::nullopt;
      if (!head) throw NetworkError(std::format("{} of {} has gone", target_.branch, target_.id));
      url = Look(*head);
      if (!url) url = SendCommit();
    };
    // Losing to others' commits is no fault.
    hub_.Retry(attempt, [&] { return parent_.commit != last_parent; });
    return url.value_or("");
  }

  std::string SendCommit() const {
    HttpRequest request{
        .url = BranchUrl("commit"), .method = "POST", .content_type = "application/x-ndjson"};
    request.body =
        Line("header", {{"summary", upload_.summary.empty() ? "Upload" : upload_.summary},
                        {"description", ""},
                        {"parentCommit", parent_.commit}}) +
        additions_;
    for (const auto& [path, file] : parent_.files) {
      if (HasManifest() && !IsAttributes(path) && !manifest_.files.contains(path)) {
        request.body += Line("deletedFile", {{"path", path}});
      }
    }
    if (target_.pull_request) {
      fs::create_directories(state_);
      ReplaceFile(AskedNote(), "", 0600);
    }
    HttpResponse response;
    try {
      response = hub_.Try(std::move(request));
    } catch (const PassingFault& fault) {
      if (fault.status == 429) fs::remove(AskedNote());
      throw;
    }
    CrashPoint("hub.committed");
    if (!response.ok()) fs::remove(AskedNote());
    if (response.status == 409 || response.status == 412)
      throw PassingFault(hub_.Describe(response));
    hub_.Check(response);
    std::string url = Text(json::parse(response.body, nullptr, false),
                           target_.pull_request ? "/pullRequestUrl" : "/commitUrl");
    if (url.empty()) throw PassingFault("the Hub's answer names no commit");
    return url;
  }

  const HubTarget& target_;
  const HubUpload& upload_;
  const fs::path state_;
  const std::function<void(double)>& progress_;
  std::atomic<double> fraction_ = 0;
  Destination destination_;
  const HubApi& hub_;
  // Has the files that are staged so far.
  Manifest manifest_;
  std::string additions_;
  Snapshot parent_;
};

}  // namespace

UploadFile InlineFile(std::string path, std::string content) {
  const auto bytes = std::make_shared<const std::string>(std::move(content));
  return {std::move(path), bytes->size(), Hasher().Update(*bytes).Finish(),
          [bytes](uint64_t offset) { return bytes->substr(offset, 1 << 20); }};
}

void CheckRepositoryId(const std::string& id) {
  static const std::regex kId(R"(\w([\w.-]{0,94}\w)?/\w([\w.-]{0,94}\w)?)");
  if (id.size() > 200 || !std::regex_match(id, kId) || id.contains("--") || id.contains("..") ||
      id.ends_with(".git")) {
    throw InputError(
        "'{}' cannot name a Hub repository; write OWNER/NAME, each of up to 96 letters, digits, _, "
        "- and ., with no - or . doubled or at an end",
        id);
  }
}

void CheckTarget(const HubTarget& target) {
  Destination destination(target, {});
  const HubApi& hub = destination.hub();
  if (!destination.Find()) return CheckMayCreate(hub);
  const std::optional<std::string> head = destination.Head();
  if (target.pull_request && head) {
    CheckMayPropose(hub);
  } else {
    CheckMayWrite(hub);
  }
  if (target.others != Others::kRefuse) return;
  destination.CheckOthersFiles(destination.Read(head ? *head : destination.FirstCommit()));
}

std::string Publish(const HubTarget& target, const HubUpload& upload, const fs::path& state,
                    const std::function<void(double)>& progress) {
  return Publication(target, upload, state, progress).Run();
}

}  // namespace quarry
