#include "cli/deliver.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/error.h"
#include "cli/run_view.h"
#include "hub/client.h"
#include "store/scratch.h"

namespace quarry {
namespace {

// The files that Quarry put in an output: name -> its digest and stamp.
using Manifest = std::map<std::string, std::string>;

// In place of those while the folder is being replaced.
constexpr const char* kPending = "pending";

fs::path Bookkeeping(const fs::path& folder) { return folder / ".quarry"; }

fs::path ManifestPath(const fs::path& folder, const std::string& name) {
  return Bookkeeping(folder) / (name + ".json");
}

std::string Mark(const proto::Blob& blob, const fs::path& path) {
  return fs::exists(path) ? blob.digest() + " " + FileStamp(path) : "missing";
}

void Download(Client& client, const proto::Blob& blob, const fs::path& path) {
  fs::create_directories(path.parent_path());
  const File file = File::Create(path);
  Hasher hasher;
  const auto keep = [&](uint64_t offset, const std::string& chunk) {
    file.Write(offset, std::as_bytes(std::span(chunk)));
    file.StartWriteback();
    hasher.Update(chunk);
  };
  // Each chunk is kept while the next is fetched.
  std::future<void> kept = std::async(std::launch::deferred, [] {});
  for (uint64_t done = 0; done < blob.size();) {
    std::string chunk = client.ReadBlob(blob, done);
    const uint64_t offset = std::exchange(done, done + chunk.size());
    kept.get();
    kept = std::async(std::launch::async, keep, offset, std::move(chunk));
  }
  kept.get();
  if (hasher.Finish() != blob.digest()) {
    throw std::runtime_error(std::format(
        "the stored copy of {} is damaged; delete store/blobs/{} in QUARRY_HOME and run again",
        path.filename().string(), blob.digest()));
  }
  file.Sync();
}

void KeepUsersFiles(const fs::path& from, const Manifest& ours, const fs::path& to) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(from)) {
    const fs::path name = entry.path().lexically_relative(from);
    if (ours.contains(name) || fs::is_directory(entry.symlink_status())) continue;
    fs::create_directories((to / name).parent_path());
    fs::copy(entry, to / name, fs::copy_options::copy_symlinks);
  }
}

void SetEditsAside(const fs::path& from, const Manifest& ours, const fs::path& to) {
  for (const auto& [name, mark] : ours) {
    const fs::path path = from / name;
    if (mark == kPending || !fs::is_regular_file(path) || mark.ends_with(FileStamp(path)) ||
        mark.starts_with(Hasher().UpdateFromFile(path).Finish())) {
      continue;
    }
    fs::create_directories((to / name).parent_path());
    fs::copy_file(path, to / name, fs::copy_options::overwrite_existing);
    File::Open(to / name).Sync();
    std::cerr << std::format("quarry: {} had been changed; that version is now {}\n", path.string(),
                             (to / name).string());
  }
}

void DeliverOutput(Client& client, const proto::FinishedOutput& output, const fs::path& folder,
                   const std::string& run) {
  CheckDestination(folder, output.name());
  const fs::path target = folder / output.name();
  const fs::path manifest = ManifestPath(folder, output.name());
  const auto current = [&] {
    Manifest marks;
    for (const auto& [name, blob] : output.files()) marks[name] = Mark(blob, target / name);
    return marks;
  };
  Manifest ours;
  if (fs::exists(manifest)) ours = nlohmann::json::parse(ReadFile(manifest));
  if (ours == current()) return;
  // A file of the user's may bear a name that the output has only now.
  for (const auto& [name, blob] : output.files()) ours.try_emplace(name, blob.digest());
  SetEditsAside(target, ours, folder / "edited" / run / output.name());

  const Scratch scratch(Bookkeeping(folder) / "scratch");
  const fs::path fresh = scratch.path() / "new";
  for (const auto& [name, blob] : output.files()) {
    if (!IsSafePath(name)) throw std::runtime_error("unsafe file name in an output: " + name);
    Download(client, blob, fresh / name);
    ours[name] = kPending;
  }
  if (fs::exists(target)) KeepUsersFiles(target, ours, fresh);

  ReplaceFile(manifest, nlohmann::json(ours).dump());
  fs::remove(folder / "report.json");
  // Exchanging leaves no moment without the folder, but not every file system can.
  if (fs::exists(target) &&
      renameat2(AT_FDCWD, fresh.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) {
    File::Open(folder).Sync();
  } else {
    if (fs::exists(target)) fs::rename(target, scratch.path() / "old");
    RenameDurably(fresh, target);
  }
  ReplaceFile(manifest, nlohmann::json(current()).dump());
}

}  // namespace

void CheckDestination(const fs::path& folder, const std::string& name) {
  const fs::path target = folder / name;
  if (fs::exists(target) && !(fs::is_directory(target) &&
                              (fs::is_empty(target) || fs::exists(ManifestPath(folder, name))))) {
    throw InputError("{} exists, and Quarry did not write it; move it, or choose another --out",
                     target.string());
  }
  fs::path nearest = fs::absolute(folder);
  while (!fs::exists(nearest)) nearest = nearest.parent_path();
  if (!fs::is_directory(nearest) || access(nearest.c_str(), W_OK) != 0) {
    throw InputError("{} is not a folder that you can write; choose another --out",
                     nearest.string());
  }
}

void Deliver(Client& client, const proto::RunStatus& status, const fs::path& folder) {
  fs::create_directories(folder / "logs");
  const proto::WatchReply all = client.Watch(status.id(), 0, std::chrono::milliseconds(0));
  std::string log;
  for (const std::string& line : all.log()) log += line + '\n';
  WriteFile(folder / "logs" / (status.id() + ".log"), log);
  if (status.state() != proto::RunStatus::DONE) return;

  for (const proto::FinishedOutput& output : status.outputs()) {
    DeliverOutput(client, output, folder, status.id());
  }
  const Scratch scratch(Bookkeeping(folder) / "scratch");
  WriteFile(scratch.path() / "report", ReportJson(status));
  RenameDurably(scratch.path() / "report", folder / "report.json");
}

}  // namespace quarry
