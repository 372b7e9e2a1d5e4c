#include "store/blob_store.h"

#include <stdexcept>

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
  RenameDurably(file, Path(blob));
  return blob;
}

bool BlobStore::Has(const proto::Blob& blob) const {
  std::error_code error;
  return fs::file_size(Path(blob), error) == blob.size() && !error;
}

fs::path BlobStore::Path(const proto::Blob& blob) const {
  if (!IsHex(blob.digest(), 64)) throw std::invalid_argument("malformed blob digest");
  return root_ / "blobs" / blob.digest();
}

void BlobStore::Remove(const proto::Blob& blob) const { fs::remove(Path(blob)); }

uint64_t BlobStore::FreeBytes() const { return fs::space(root_).available; }

}  // namespace quarry
