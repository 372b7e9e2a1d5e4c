#include "hub/digest_memo.h"

#include "base/digest.h"
#include "base/error.h"

namespace quarry {
namespace {

bool IsGitId(const std::string& digest) { return digest.size() == 40; }

std::string HashFile(const fs::path& path, bool git) {
  if (!git) return Hasher().UpdateFromFile(path).Finish();
  const std::string header = std::format("blob {}", fs::file_size(path)) + '\0';
  return Hasher(Hasher::Kind::kSha1).Update(header).UpdateFromFile(path).Finish();
}

fs::path NotePath(const fs::path& home, const fs::path& path, bool git) {
  return home / "digests" / Hasher().Update(git ? "git " : "").Update(path.string()).Finish();
}

}  // namespace

std::string DigestMemo::Digest(const fs::path& path, const std::string& stamp, bool git) const {
  if (!home_) return Hasher().Update(path.string()).Finish();
  if (const fs::path note = NotePath(*home_, path, git); fs::exists(note)) {
    const std::string text = ReadFile(note);
    if (text.starts_with(stamp + " ")) return text.substr(stamp.size() + 1);
  }
  std::string digest = HashFile(path, git);
  Note(path, stamp, digest);
  return digest;
}

void DigestMemo::Note(const fs::path& path, const std::string& stamp,
                      const std::string& digest) const {
  if (!home_) return;
  const fs::path note = NotePath(*home_, path, IsGitId(digest));
  fs::create_directories(note.parent_path());
  ReplaceFile(note, stamp + " " + digest);
}

void DigestMemo::Identify(proto::SourceFile& file) const {
  file.set_stamp(FileStamp(file.path()));
  file.set_digest(Digest(file.path(), file.stamp(), /*git=*/false));
}

bool DigestMemo::Confirm(proto::SourceFile& file) const {
  if (!fs::exists(file.path()) || fs::file_size(file.path()) != file.size()) return false;
  const std::string stamp = FileStamp(file.path());
  if (home_ && Digest(file.path(), stamp, IsGitId(file.digest())) != file.digest()) return false;
  file.set_stamp(stamp);
  return true;
}

void DigestMemo::Remember(const proto::SourceFile& file) const {
  Note(file.path(), FileStamp(file.path()), file.digest());
}

bool HasDigest(const fs::path& path, const std::string& digest) {
  return HashFile(path, IsGitId(digest)) == digest;
}

fs::path CheckedPath(const proto::SourceFile& file) {
  const fs::path path = file.path();
  if (fs::exists(path) &&
      (file.stamp().empty() || file.stamp() == FileStamp(path) || HasDigest(path, file.digest()))) {
    return path;
  }
  throw InputError("{} has changed or gone since the run began; run the recipe again", file.path());
}

}  // namespace quarry
