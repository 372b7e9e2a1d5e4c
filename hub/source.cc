#include "hub/source.h"

#include <unistd.h>

#include <algorithm>
#include <regex>

#include "base/error.h"
#include "hub/cache.h"

namespace quarry {
namespace {

class LocalFolder final : public Source {
 public:
  LocalFolder(fs::path folder, DigestMemo digests)
      : folder_(std::move(folder)), digests_(std::move(digests)) {}

  std::optional<proto::HubRevision> revision() const override { return std::nullopt; }

  std::vector<std::string> Names() const override {
    std::vector<std::string> names;
    for (fs::recursive_directory_iterator it(folder_,
                                             fs::directory_options::skip_permission_denied);
         it != fs::recursive_directory_iterator(); ++it) {
      if (it.depth() > 0) it.disable_recursion_pending();
      if (it->is_regular_file()) names.push_back(it->path().lexically_relative(folder_));
    }
    std::ranges::sort(names);
    return names;
  }

  uint64_t Size(const std::string& name) const override {
    const fs::path path = folder_ / name;
    if (access(path.c_str(), R_OK) != 0) {
      throw InputError("{} cannot be read; check its permissions", path.string());
    }
    return fs::file_size(path);
  }

  proto::SourceFile Describe(const std::string& name) override {
    proto::SourceFile file;
    file.set_name(name);
    file.set_path(folder_ / name);
    file.set_size(Size(name));
    digests_.Identify(file);
    return file;
  }

  std::string Read(const std::string& name, uint64_t offset, uint64_t count) override {
    return File::Open(folder_ / name).ReadString(offset, count);
  }

 private:
  fs::path folder_;
  DigestMemo digests_;
};

class HubRepository final : public Source {
 public:
  HubRepository(const std::string& name, DigestMemo digests)
      : revision_(PinRepository(name, /*dataset=*/false)),
        files_(CachedListing(revision_)),
        digests_(std::move(digests)) {}

  std::optional<proto::HubRevision> revision() const override { return revision_; }

  std::vector<std::string> Names() const override {
    std::vector<std::string> names;
    for (const auto& [name, file] : files_) names.push_back(name);
    return names;
  }

  uint64_t Size(const std::string& name) const override { return files_.at(name).size; }

  proto::SourceFile Describe(const std::string& name) override {
    const HubFile& listed = files_.at(name);
    proto::SourceFile file;
    file.set_name(name);
    file.set_digest(listed.digest());
    file.set_size(listed.size);
    file.set_path(BlobPath(revision_, listed));
    if (digests_.Confirm(file)) LinkIntoSnapshot(revision_, file);
    return file;
  }

  std::string Read(const std::string& name, uint64_t offset, uint64_t count) override {
    const proto::SourceFile file = Describe(name);
    // A file that is wanted whole may as well be checked and kept.
    const bool whole = count == file.size();
    if (whole && file.stamp().empty()) Fetch(revision_, file, digests_, [](double) {});
    if (whole || !file.stamp().empty()) return File::Open(file.path()).ReadString(offset, count);
    std::string bytes;
    ReadRange(revision_, name, offset, offset + count,
              [&](std::string_view part) { bytes += part; });
    return bytes;
  }

 private:
  proto::HubRevision revision_;
  HubListing files_;
  DigestMemo digests_;
};

}  // namespace

std::unique_ptr<Source> OpenModel(const std::string& model, const DigestMemo& digests) {
  if (!model.starts_with('/')) return std::make_unique<HubRepository>(model, digests);
  if (!fs::is_directory(model)) {
    throw InputError("model {} is not a folder; name the folder that holds config.json", model);
  }
  return std::make_unique<LocalFolder>(model, digests);
}

proto::HubRevision PinRepository(const std::string& name, bool dataset) {
  static const std::regex kName(R"(((?:\w[\w.-]*/)?\w[\w.-]*)(?:@(\S+))?)");
  std::smatch match;
  if (name.size() > 512 || !std::regex_match(name, match, kName) || name.contains("..") ||
      (match[2].matched && !IsSafePath(match[2]))) {
    throw InputError("'{}' is neither a folder nor a Hub id such as OWNER/NAME@REVISION", name);
  }
  return PinRevision(match[1], dataset, match[2].matched ? match.str(2) : "main");
}

}  // namespace quarry
