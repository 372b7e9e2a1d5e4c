#include "hub/cache.h"

#include <fcntl.h>

#include <atomic>
#include <future>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "hub/http.h"

namespace quarry {
namespace {

using nlohmann::json;

constexpr const char* kPartSuffix = ".quarry.incomplete";

fs::path RepositoryFolder(const proto::HubRevision& repository) {
  std::string name = (repository.dataset() ? "datasets/" : "models/") + repository.id();
  for (size_t slash = 0; (slash = name.find('/')) != std::string::npos;)
    name.replace(slash, 1, "--");
  const std::string root =
      GetEnv("HF_HUB_CACHE").value_or(GetEnv("HUGGINGFACE_HUB_CACHE").value_or(HubHome() / "hub"));
  return fs::absolute(ExpandHome(root)) / name;
}

// The Python tools take a ref or a listing without its snapshot for damage.
void Store(const proto::HubRevision& revision, const fs::path& path, const std::string& content) {
  TryWriting([&] {
    fs::create_directories(RepositoryFolder(revision) / "snapshots" / revision.commit());
    fs::create_directories(path.parent_path());
    ReplaceFile(path, content);
  });
}

std::string ReadRef(const fs::path& path) {
  const std::string commit = fs::is_regular_file(path) ? ReadFile(path) : "";
  return IsHex(commit, 40) ? commit : "";
}

// What can be told without the Hub from a snapshot that older Python tools left.
HubListing ListSnapshot(const fs::path& snapshot) {
  HubListing files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot)) {
    if (!entry.is_symlink() || !entry.is_regular_file()) continue;
    const std::string digest = fs::read_symlink(entry).filename();
    files[entry.path().lexically_relative(snapshot)] = {entry.file_size(), digest,
                                                        IsHex(digest, 64) ? digest : ""};
  }
  return files;
}

// Fills `output` from `first` on, and returns its digest. Another thread hashes the file as it
// grows, while its pages are still in memory, and has the disk start on them.
std::string Receive(const proto::HubRevision& revision, const proto::SourceFile& file,
                    const File& output, uint64_t first,
                    const std::function<void(double)>& progress) {
  constexpr uint64_t kStepBytes = 16 << 20;
  constexpr uint64_t kAbandoned = UINT64_MAX;
  std::atomic<uint64_t> written = first;
  std::future<std::string> digest = std::async(std::launch::async, [&] {
    Hasher hasher = HasherFor(file);
    for (uint64_t hashed = 0; hashed < file.size();) {
      written.wait(hashed);
      const uint64_t end = written;
      if (end == kAbandoned) break;
      const uint64_t count = std::min(end - hashed, kStepBytes);
      output.StartWriteback();
      hasher.UpdateFromFile(output.path(), hashed, count);
      hashed += count;
    }
    return hasher.Finish();
  });
  const auto announce = [&](uint64_t bytes) {
    written = bytes;
    written.notify_one();
  };
  uint64_t done = first;
  const auto report = [&] {
    progress(static_cast<double>(done) / static_cast<double>(file.size()));
  };
  const auto take = [&](std::string_view bytes) {
    output.Write(done, std::as_bytes(std::span(bytes)));
    done += bytes.size();
    if (done - written >= kStepBytes) announce(done);
  };
  try {
    ReadRange(revision, file.name(), first, file.size(), take, report);
  } catch (...) {
    announce(kAbandoned);
    throw;
  }
  announce(done);
  return digest.get();
}

void Download(const proto::HubRevision& revision, const proto::SourceFile& file,
              const std::function<void(double)>& progress) {
  const fs::path part = file.path() + kPartSuffix;
  // Bad bytes may be an earlier process's, so a download that fails the check starts over once.
  for (int attempt = 0; attempt < 2; ++attempt) {
    const File output(part, O_WRONLY | O_CREAT);
    const uint64_t done = std::min(output.size(), file.size());
    if (const uint64_t free = fs::space(part).available; free < file.size() - done) {
      throw InputError("{} needs {}, but the Hub cache has {} free; make room, or set HF_HOME",
                       file.name(), FormatBytes(file.size() - done), FormatBytes(free));
    }
    if (Receive(revision, file, output, done, progress) == file.digest() &&
        output.size() == file.size()) {
      return RenameDurably(part, file.path());
    }
    fs::remove(part);
  }
  throw WrongDigest(revision, file);
}

}  // namespace

fs::path HubHome() {
  return ExpandHome(
      GetEnv("HF_HOME").value_or(GetEnv("XDG_CACHE_HOME").value_or("~/.cache") + "/huggingface"));
}

proto::HubRevision PinRevision(const std::string& id, bool dataset, const std::string& revision) {
  proto::HubRevision pinned;
  pinned.set_endpoint(HubEndpoint());
  pinned.set_id(id);
  pinned.set_dataset(dataset);
  pinned.set_commit(revision);
  if (IsHex(revision, 40)) return pinned;

  // Quarry keeps a ref of its own: moving that of the Python tools to a commit whose files are not
  // all here would break them offline.
  const fs::path refs = RepositoryFolder(pinned) / "refs";
  const std::string own = ReadRef(refs / "quarry" / revision);
  const std::string known = own.empty() ? ReadRef(refs / revision) : own;
  const bool cached = !known.empty();
  try {
    pinned.set_commit(cached && HubOffline() ? known : ResolveRevision(pinned, revision, !cached));
  } catch (const NetworkError&) {
    if (!cached) throw;
    pinned.set_commit(known);
  }
  if (pinned.commit() != own) Store(pinned, refs / "quarry" / revision, pinned.commit());
  if (!fs::exists(refs / revision)) Store(pinned, refs / revision, pinned.commit());
  return pinned;
}

HubListing CachedListing(const proto::HubRevision& revision) {
  const fs::path folder = RepositoryFolder(revision);
  const fs::path path = folder / "trees" / (revision.commit() + ".json");
  json tree = fs::exists(path) ? json::parse(ReadFile(path), nullptr, false) : json();
  HubListing files;
  if (tree.is_object() && tree["format_version"] == 1) {
    for (const auto& [name, entry] : tree["files"].items()) {
      const json& sha256 = entry["lfs_sha256"];
      files[name] = {entry["size"], entry["blob_id"], sha256.is_string() ? sha256 : json("")};
    }
    // A gated repository that was listed without access has asterisks for digests.
    const auto usable = [](const auto& file) { return !file.second.sha256.starts_with('*'); };
    if (std::ranges::all_of(files, usable)) return files;
  }
  const fs::path snapshot = folder / "snapshots" / revision.commit();
  if (HubOffline() && fs::exists(snapshot)) return ListSnapshot(snapshot);

  files = ListFiles(revision);
  tree = {{"format_version", 1}, {"files", json::object()}};
  for (const auto& [name, file] : files) {
    json& entry = tree["files"][name] = {{"size", file.size}, {"blob_id", file.git_id}};
    if (!file.sha256.empty()) entry.update({{"lfs_sha256", file.sha256}, {"lfs_size", file.size}});
  }
  Store(revision, path, tree.dump());
  return files;
}

fs::path BlobPath(const proto::HubRevision& revision, const HubFile& file) {
  return RepositoryFolder(revision) / "blobs" / file.digest();
}

void LinkIntoSnapshot(const proto::HubRevision& revision, const proto::SourceFile& file) {
  const fs::path blob = file.path();
  const fs::path link =
      blob.parent_path().parent_path() / "snapshots" / revision.commit() / file.name();
  if (fs::exists(fs::symlink_status(link))) return;
  TryWriting([&] {
    fs::create_directories(link.parent_path());
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link);
  });
}

void RemoveFromCache(const fs::path& blob) {
  TryWriting([&] {
    std::vector<fs::path> links;
    for (const fs::directory_entry& entry :
         fs::recursive_directory_iterator(blob.parent_path().parent_path())) {
      if (entry.is_symlink() && fs::read_symlink(entry).filename() == blob.filename())
        links.push_back(entry);
    }
    for (const fs::path& link : links) fs::remove(link);
    fs::remove(blob);
    fs::remove(blob.string() + kPartSuffix);
  });
}

void Fetch(const proto::HubRevision& revision, proto::SourceFile file, const DigestMemo& digests,
           const std::function<void(double)>& progress) {
  const fs::path blobs = fs::path(file.path()).parent_path();
  const fs::path folder = blobs.parent_path();
  const fs::path locks = folder.parent_path() / ".locks" / folder.filename();
  fs::create_directories(blobs);
  fs::create_directories(locks);
  const File lock(locks / (file.digest() + ".lock"), O_RDWR | O_CREAT, 0664);
  lock.Lock();
  if (!digests.Confirm(file)) {
    Download(revision, file, progress);
    digests.Remember(file);
  }
  LinkIntoSnapshot(revision, file);
}

void TryWriting(const std::function<void()>& write) {
  try {
    write();
  } catch (const std::system_error&) {
    return;
  }
}

Hasher HasherFor(const proto::SourceFile& file) {
  return IsHex(file.digest(), 40) ? GitHasher(file.size()) : Hasher();
}

InputError WrongDigest(const proto::HubRevision& revision, const proto::SourceFile& file) {
  return InputError(
      "{} of {} does not match the digest that {} lists; try later, or another mirror", file.name(),
      revision.id(), revision.endpoint());
}

}  // namespace quarry
