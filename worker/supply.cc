#include "worker/supply.h"

#include <sys/stat.h>
#include <unistd.h>

#include <set>

#include "base/crash_point.h"
#include "hub/digest_memo.h"
#include "store/blob_writer.h"

namespace quarry {
namespace {

// Unlike a FileStamp, it outlasts a new link. Empty if there is no such file.
std::string Identity(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "";
  return std::format("{}-{}-{}.{}", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec);
}

fs::path Visible(const std::string& shared) {
  if (!fs::is_directory(shared))
    throw std::runtime_error(std::format("this worker does not see the shared store {}", shared));
  return shared;
}

}  // namespace

Supply::Supply(const proto::Assignment& assignment, Client& client, Depot& depot, Lease& lease)
    : assignment_(assignment),
      client_(client),
      depot_(depot),
      lease_(lease),
      is_shared_(assignment.store().starts_with('/')),
      scratch_(is_shared_ ? nullptr : std::make_unique<Scratch>(depot.cache.scratch_root())),
      store_(is_shared_ ? Visible(assignment.store()) : scratch_->path() / "store") {
  // Most of those files are long gone, and any other is only hashed again.
  constexpr size_t kMostChecked = 100'000;
  if (depot.checked.size() > kMostChecked) depot.checked.clear();
  const std::string& location = assignment.store();
  if (IsS3(location) && (!depot.bucket || depot.bucket->location() != location))
    depot.bucket = std::make_unique<S3Store>(location);
}

bool Supply::IsChecked(const fs::path& path, const std::string& digest) {
  const std::string identity = Identity(path);
  if (identity.empty()) return false;
  if (depot_.checked[digest] == identity) return true;
  bool is_right = false;
  lease_.Persist([&] { is_right = HasDigest(path, digest); });
  if (is_right) depot_.checked[digest] = identity;
  return is_right;
}

std::optional<fs::path> Supply::Download(const std::string& digest, uint64_t size,
                                         const std::function<std::string(uint64_t)>& read) {
  if (digest.find_first_of("/.") != std::string::npos) throw std::runtime_error("malformed digest");
  if (!scratch_) scratch_ = std::make_unique<Scratch>(depot_.cache.scratch_root());
  fs::path path = scratch_->path() / digest;
  if ((fs::exists(path) || depot_.cache.Link(digest, path)) && IsChecked(path, digest)) return path;

  fs::remove(path);
  BlobWriter writer(File::Create(path));
  writer.Receive(size, [&](uint64_t offset) {
    std::string chunk;
    lease_.Persist([&] { chunk = read(offset); });
    return chunk;
  });
  if (writer.Finish() == digest) depot_.checked[digest] = Identity(path);
  if (!IsChecked(path, digest)) return std::nullopt;
  depot_.cache.Add(digest, path);
  return path;
}

fs::path Supply::Bring(const proto::Blob& blob) {
  if (is_shared_) {
    if (!IsChecked(store_.Path(blob), blob.digest())) throw DamagedBlob(blob);
    return store_.Path(blob);
  }
  const std::optional<fs::path> path = Download(blob.digest(), blob.size(), [&](uint64_t offset) {
    return IsS3(assignment_.store()) ? depot_.bucket->Read(blob, offset)
                                     : client_.ReadBlob(blob, offset);
  });
  if (!path) throw DamagedBlob(blob);
  return *path;
}

fs::path Supply::Bring(const proto::SourceFile& file) {
  std::error_code missing;
  if (fs::file_size(file.path(), missing) == file.size() &&
      access(file.path().c_str(), R_OK) == 0) {
    // One without a stamp is named by its digest, and was checked as it was fetched.
    const bool is_same = file.stamp().empty() || file.stamp() == FileStamp(file.path());
    if (is_same || IsChecked(file.path(), file.digest())) return file.path();
  }
  const std::optional<fs::path> path = Download(file.digest(), file.size(), [&](uint64_t offset) {
    return client_.ReadSource(assignment_.job().key(), file.digest(), offset);
  });
  if (!path) throw SourceChanged(file);
  return *path;
}

std::string Supply::Bring(const proto::PieceWanted& piece) {
  std::string bytes;
  lease_.Persist([&] {
    bytes = client_.ReadSource(assignment_.job().key(), piece.digest(), piece.offset(),
                               /*from_hub=*/true);
  });
  return bytes;
}

void Supply::Send(const proto::Blob& blob) {
  const fs::path path = store_.Path(blob);
  // Then it is an input that the job keeps.
  if (!fs::exists(path)) return;
  if (!is_shared_) {
    CrashPoint("before-send");
    const Persister persist = std::bind_front(&Lease::Persist, &lease_);
    IsS3(assignment_.store()) ? depot_.bucket->Upload(path, blob, persist)
                              : client_.WriteBlob(path, blob, /*is_upload=*/false, persist);
    CrashPoint("after-send");
  }
  depot_.checked[blob.digest()] = Identity(path);
}

void Supply::SendState(const proto::Blob& blob) {
  Send(blob);
  if (!is_shared_) fs::remove(store_.Path(blob));
}

void Supply::Send(const proto::JobResult& result) {
  std::set<std::string> done;
  // In a shared store, a kept input is there too, but this worker has not made it.
  if (is_shared_) {
    for (const auto& [input, given] : assignment_.inputs()) {
      for (const auto& [name, blob] : given.files()) done.insert(blob.digest());
    }
  }
  for (const auto& [name, blob] : result.files()) {
    if (!done.insert(blob.digest()).second) continue;
    Send(blob);
    if (!is_shared_ && store_.Has(blob)) depot_.cache.Add(blob.digest(), store_.Path(blob));
  }
  for (const auto& [key, made] : result.by_products()) Send(made);
}

}  // namespace quarry
