#include "store/blob_store.h"

#include "base/crash_point.h"
#include "base/digest.h"

namespace quarry {

BlobStore::BlobStore(const fs::path& root) : root_(fs::absolute(root)) {
  if (fs::create_directories(root_ / "blobs")) {
    File::Open(root_).Sync();
    File::Open(root_.parent_path()).Sync();
  }
}

proto::Blob BlobStore::Put(const fs::path& file) const {
  // The disk works while the file is hashed.
  File::Open(file).StartWriteback();
  proto::Blob blob;
  blob.set_digest(Hasher().UpdateFromFile(file).Finish());
  blob.set_size(fs::file_size(file));
  Put(file, blob);
  return blob;
}

void BlobStore::Put(const fs::path& file, const proto::Blob& blob) const {
  CrashPoint("before-put");
  RenameDurably(file, Path(blob));
  CrashPoint("after-put");
}

bool BlobStore::Has(const proto::Blob& blob) const {
  std::error_code error;
  const uint64_t size = fs::file_size(Path(blob), error);
  // A disk or server that fails now may still have it.
  return error ? error != std::errc::no_such_file_or_directory : size == blob.size();
}

void BlobStore::Remove(const proto::Blob& blob) const {
  CrashPoint("before-remove");
  // The next collection tries again.
  std::error_code ignored;
  fs::remove(Path(blob), ignored);
  CrashPoint("after-remove");
}

std::string BlobStore::Read(const proto::Blob& blob, uint64_t offset) const {
  if (!Has(blob) || offset >= blob.size()) throw DamagedBlob(blob);
  return File::Open(Path(blob)).ReadString(offset, std::min(kChunkBytes, blob.size() - offset));
}

std::vector<proto::Blob> BlobStore::ListOlder(double seconds) const {
  std::vector<proto::Blob> blobs;
  for (const fs::directory_entry& entry : fs::directory_iterator(root_ / "blobs")) {
    std::error_code gone;
    proto::Blob blob;
    blob.set_digest(entry.path().filename().string());
    blob.set_size(entry.file_size(gone));
    if (!gone && IsHex(blob.digest(), 64) && FileAge(entry) >= seconds) blobs.push_back(blob);
  }
  return blobs;
}

uint64_t BlobStore::FreeBytes() const { return fs::space(root_).available; }

}  // namespace quarry
