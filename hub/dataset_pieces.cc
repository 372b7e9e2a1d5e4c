#include "hub/dataset_pieces.h"

#include <format>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "hub/cache.h"

namespace quarry {
namespace {

proto::HubRevision RevisionOf(const proto::SourceFile& file) {
  const std::string address(file.path().substr(kDatasetScheme.size()));
  const size_t at = address.find('@');
  proto::HubRevision revision;
  revision.set_endpoint(HubEndpoint());
  revision.set_id(address.substr(0, at));
  revision.set_dataset(true);
  revision.set_commit(address.substr(at + 1, address.find('/', at) - at - 1));
  return revision;
}

// The Python tools set this folder aside for other programs, and their cache scanner stays out.
fs::path PiecePath(const proto::SourceFile& file, uint64_t begin) {
  const fs::path assets = ExpandHome(GetEnv("HF_ASSETS_CACHE").value_or(HubHome() / "assets"));
  return assets / "quarry" / file.digest() / std::to_string(begin);
}

bool IsContentOf(const proto::SourceFile& file, const std::string& bytes) {
  return HasherFor(file).Update(bytes).Finish() == file.digest();
}

bool HasSize(const fs::path& path, uint64_t size) {
  std::error_code missing;
  return fs::file_size(path, missing) == size;
}

std::string WholePiece(const proto::SourceFile& file, uint64_t begin) {
  const proto::HubRevision revision = RevisionOf(file);
  const uint64_t size = std::min(kDatasetPieceBytes, file.size() - begin);
  const fs::path whole = BlobPath(revision, {.git_id = std::string(file.digest())});
  if (HasSize(whole, file.size())) return File::Open(whole).ReadString(begin, size);
  const fs::path path = PiecePath(file, begin);
  if (HasSize(path, size)) return ReadFile(path);

  std::string bytes;
  ReadRange(revision, std::string(file.name()), begin, begin + size,
            [&](std::string_view part) { bytes += part; });
  if (size == file.size() && !IsContentOf(file, bytes)) throw WrongDigest(revision, file);
  TryWriting([&] {
    fs::create_directories(path.parent_path());
    ReplaceFile(path, bytes);
  });
  return bytes;
}

}  // namespace

proto::SourceFile DescribeInPieces(const proto::HubRevision& revision, const std::string& name,
                                   const HubFile& listed) {
  proto::SourceFile file;
  file.set_name(name);
  file.set_digest(listed.digest());
  file.set_size(listed.size);
  file.set_path(std::format("{}{}@{}/{}", kDatasetScheme, revision.id(), revision.commit(), name));
  return file;
}

std::string ReadPiece(const proto::SourceFile& file, uint64_t offset) {
  if (offset >= file.size()) return "";
  const uint64_t within = offset % kDatasetPieceBytes;
  return WholePiece(file, offset - within).substr(within);
}

}  // namespace quarry
