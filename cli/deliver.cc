#include "cli/deliver.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/crash_point.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "base/threads.h"
#include "coordinator/pages/page.h"
#include "coordinator/report.h"
#include "hub/client.h"
#include "store/blob_writer.h"
#include "store/pieces.h"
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

using Pieces = std::vector<proto::Blob>;

// A digest, after the "SIZE:DIGEST," of each piece but the last.
std::string Content(const Pieces& pieces) {
  std::string text;
  for (const proto::Blob& piece : std::span(pieces).first(pieces.size() - 1)) {
    text += std::format("{}:{},", piece.size(), piece.digest());
  }
  return text + pieces.back().digest();
}

bool Holds(const fs::path& path, std::string content) {
  uint64_t offset = 0;
  for (size_t colon = 0; (colon = content.find(':')) != std::string::npos;) {
    const uint64_t size = std::stoull(content);
    content.erase(0, colon + 1);
    if (!content.starts_with(Hasher().UpdateFromFile(path, offset, size).Finish())) return false;
    content.erase(0, content.find(',') + 1);
    offset += size;
  }
  return content.starts_with(Hasher().UpdateFromFile(path, offset).Finish());
}

std::string Mark(const Pieces& pieces, const fs::path& path) {
  return fs::exists(path) ? Content(pieces) + " " + FileStamp(path) : "missing";
}

void ReadNearby(const BlobStore& store, const proto::Blob& blob, BlobWriter& writer) {
  // It stays in the core's cache from reading to hashing.
  constexpr uint64_t kChunk = 256 << 10;
  if (!store.Has(blob)) throw DamagedBlob(blob);
  const File file = File::Open(store.Path(blob));
  std::string chunk;
  for (uint64_t done = 0; done < blob.size(); done += kChunk) {
    if (Interrupted() != 0) throw Interruption();
    chunk.resize(std::min(kChunk, blob.size() - done));
    file.Read(done, std::as_writable_bytes(std::span(chunk)));
    writer.Write(chunk);
  }
  // The copy can have its memory.
  file.DropFromCache();
}

struct Transfer {
  proto::Blob blob;
  fs::path path;
  uint64_t offset;
};

void Copy(const Origin& origin, const Transfer& transfer) {
  const proto::Blob& blob = transfer.blob;
  BlobWriter writer(File(transfer.path, O_WRONLY), transfer.offset);
  if (origin.store != nullptr) {
    ReadNearby(*origin.store, blob, writer);
  } else {
    writer.Receive(blob.size(), [&](uint64_t offset) {
      if (Interrupted() != 0) throw Interruption();
      return origin.client.ReadBlob(blob, offset);
    });
  }
  if (writer.Finish() != blob.digest()) throw DamagedBlob(blob);
}

void CopyAll(const Origin& origin, const std::map<std::string, Pieces>& files,
             const fs::path& folder) {
  std::vector<Transfer> transfers;
  for (const auto& [name, pieces] : files) {
    if (!IsSafePath(name)) throw std::runtime_error("unsafe file name in an output: " + name);
    fs::create_directories((folder / name).parent_path());
    WriteFile(folder / name, "");
    for (uint64_t offset = 0; const proto::Blob& piece : pieces) {
      transfers.push_back({piece, folder / name, std::exchange(offset, offset + piece.size())});
    }
  }
  if (origin.store != nullptr) {
    ForEachOnCores(transfers.size(), [&](size_t i) { Copy(origin, transfers[i]); });
  } else {
    for (const Transfer& transfer : transfers) Copy(origin, transfer);
  }
  // Not one by one, so that the disk never waits for the next file.
  for (const auto& [name, pieces] : files) File::Open(folder / name).Sync();
}

void KeepUsersFiles(const fs::path& from, const Manifest& ours, const fs::path& to) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(from)) {
    const fs::path name = entry.path().lexically_relative(from);
    if (ours.contains(name) || fs::is_directory(entry.symlink_status())) continue;
    fs::create_directories((to / name).parent_path());
    fs::copy(entry, to / name, fs::copy_options::copy_symlinks);
    if (!entry.is_symlink()) File::Open(to / name).Sync();
  }
}

void SetEditsAside(const fs::path& from, const Manifest& ours, const fs::path& to) {
  for (const auto& [name, mark] : ours) {
    const fs::path path = from / name;
    if (mark == kPending || !fs::is_regular_file(path) || mark.ends_with(FileStamp(path)) ||
        Holds(path, mark)) {
      continue;
    }
    fs::create_directories((to / name).parent_path());
    fs::copy_file(path, to / name, fs::copy_options::overwrite_existing);
    File::Open(to / name).Sync();
    std::cerr << std::format("quarry: {} had been changed; that version is now {}\n", path.string(),
                             (to / name).string());
  }
}

// Exchanging leaves no moment without the folder, but not every file system can. Then the former
// one waits at `aside`.
void ReplaceFolder(const fs::path& target, const fs::path& fresh, const fs::path& aside) {
  File::Open(fresh).Sync();
  if (fs::exists(target) &&
      renameat2(AT_FDCWD, fresh.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) {
    return File::Open(target.parent_path()).Sync();
  }
  if (fs::exists(target)) fs::rename(target, aside);
  RenameDurably(fresh, target);
  fs::remove_all(aside);
}

void DeliverOutput(const Origin& origin, const proto::FinishedOutput& output,
                   const fs::path& folder, const std::string& run) {
  CheckDestination(folder, output.name());
  const fs::path target = folder / output.name();
  const fs::path manifest = ManifestPath(folder, output.name());
  // After a kill, it may hold the only copies of the user's files.
  const fs::path aside = Bookkeeping(folder) / (output.name() + ".old");
  if (fs::exists(aside) && (!fs::exists(target) || fs::is_empty(target))) fs::rename(aside, target);
  fs::remove_all(aside);
  const std::map<std::string, Pieces> files = GroupPieces(output.files());
  const auto current = [&] {
    Manifest marks;
    for (const auto& [name, pieces] : files) marks[name] = Mark(pieces, target / name);
    return marks;
  };
  Manifest ours;
  if (fs::exists(manifest)) ours = nlohmann::json::parse(ReadFile(manifest));
  if (ours == current()) return;
  // A file of the user's may bear a name that the output has only now.
  for (const auto& [name, pieces] : files) ours.try_emplace(name, Content(pieces));
  SetEditsAside(target, ours, folder / "edited" / run / output.name());

  const Scratch scratch(Bookkeeping(folder) / "scratch");
  const fs::path fresh = scratch.path() / "new";
  CopyAll(origin, files, fresh);
  for (const auto& [name, pieces] : files) ours[name] = kPending;
  if (fs::exists(target)) KeepUsersFiles(target, ours, fresh);

  ReplaceFile(manifest, nlohmann::json(ours).dump());
  fs::remove(folder / "report.json");
  fs::remove(folder / "report.html");
  CrashPoint("before-deliver");
  ReplaceFolder(target, fresh, aside);
  CrashPoint("after-deliver");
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

void DeliverLog(Client& client, const std::string& run, const fs::path& folder) {
  fs::create_directories(folder / "logs");
  const proto::WatchReply all = client.Watch(run, 0, std::chrono::milliseconds(0));
  std::string log;
  for (const std::string& line : all.log()) log += line + '\n';
  WriteFile(folder / "logs" / (run + ".log"), log);
}

void Deliver(const Origin& origin, const proto::RunStatus& status, const fs::path& folder) {
  DeliverLog(origin.client, status.id(), folder);
  if (status.outputs().empty()) return;

  const proto::Trace trace = origin.client.GetTrace(status.id());
  for (const proto::FinishedOutput& output : status.outputs()) {
    DeliverOutput(origin, output, folder, status.id());
  }
  const Scratch scratch(Bookkeeping(folder) / "scratch");
  WriteFile(scratch.path() / "page", ReportHtml(status, trace));
  RenameDurably(scratch.path() / "page", folder / "report.html");
  WriteFile(scratch.path() / "report", ReportJson(status));
  RenameDurably(scratch.path() / "report", folder / "report.json");
}

}  // namespace quarry
