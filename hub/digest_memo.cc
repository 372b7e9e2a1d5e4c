#include "hub/digest_memo.h"

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "base/threads.h"

namespace quarry {
namespace {

using Kind = DigestMemo::Kind;

// One SHA-256 cannot be shared out, so a large local file gets that of its pieces' digests.
constexpr uint64_t kPieceBytes = 64 << 20;
constexpr uint64_t kLargeBytes = 8 * kPieceBytes;
constexpr const char* kPiecesMark = "pieces-";

std::map<std::string, std::string>& Relocated() {
  static std::map<std::string, std::string> paths;
  return paths;
}

Kind KindOf(const std::string& digest) {
  return digest.size() == 40               ? Kind::kGit
         : digest.starts_with(kPiecesMark) ? Kind::kPieces
                                           : Kind::kWhole;
}

std::string HashFile(const fs::path& path, Kind kind) {
  if (kind == Kind::kWhole) return Hasher().UpdateFromFile(path).Finish();
  if (kind == Kind::kGit) return GitHasher(fs::file_size(path)).UpdateFromFile(path).Finish();
  std::vector<std::string> pieces(1 + fs::file_size(path) / kPieceBytes);
  ForEachOnCores(pieces.size(), [&](size_t i) {
    pieces[i] = Hasher().UpdateFromFile(path, i * kPieceBytes, kPieceBytes).Finish();
  });
  return kPiecesMark + Hasher().Update(Join(pieces)).Finish();
}

fs::path NotePath(const fs::path& home, const fs::path& path, Kind kind) {
  return home / "digests" /
         Hasher().Update(kind == Kind::kGit ? "git " : "").Update(path.string()).Finish();
}

}  // namespace

std::string DigestMemo::Digest(const fs::path& path, const std::string& stamp, Kind kind) const {
  if (!home_) return Hasher().Update(path.string()).Finish();
  if (const fs::path note = NotePath(*home_, path, kind); fs::exists(note)) {
    const std::string text = ReadFile(note);
    if (text.starts_with(stamp + " ")) return text.substr(stamp.size() + 1);
    // A file that was only touched keeps its digest, and so its results.
    kind = KindOf(text.substr(text.find(' ') + 1)) == Kind::kWhole ? Kind::kWhole : kind;
  }
  std::string digest = HashFile(path, kind);
  Note(path, stamp, digest);
  return digest;
}

void DigestMemo::Note(const fs::path& path, const std::string& stamp,
                      const std::string& digest) const {
  if (!home_) return;
  const fs::path note = NotePath(*home_, path, KindOf(digest));
  fs::create_directories(note.parent_path());
  ReplaceFile(note, stamp + " " + digest);
}

void DigestMemo::Identify(proto::SourceFile& file) const {
  file.set_stamp(FileStamp(file.path()));
  // Text keeps the Hub's kind of digest, by which eval knows calibration's data.
  const bool in_pieces = file.size() > kLargeBytes && file.name().ends_with(".safetensors");
  file.set_digest(Digest(file.path(), file.stamp(), in_pieces ? Kind::kPieces : Kind::kWhole));
}

bool DigestMemo::Confirm(proto::SourceFile& file) const {
  if (!fs::exists(file.path()) || fs::file_size(file.path()) != file.size()) return false;
  const std::string stamp = FileStamp(file.path());
  if (home_ && Digest(file.path(), stamp, KindOf(file.digest())) != file.digest()) return false;
  file.set_stamp(stamp);
  return true;
}

void DigestMemo::Remember(const proto::SourceFile& file) const {
  Note(file.path(), FileStamp(file.path()), file.digest());
}

bool HasDigest(const fs::path& path, const std::string& digest) {
  return HashFile(path, KindOf(digest)) == digest;
}

Hasher GitHasher(uint64_t size) {
  Hasher hasher(Hasher::Kind::kSha1);
  hasher.Update(std::format("blob {}", size) + '\0');
  return hasher;
}

void RelocateSources(std::map<std::string, std::string> paths) { Relocated() = std::move(paths); }

fs::path CheckedPath(const proto::SourceFile& file) {
  if (Relocated().contains(file.digest())) return Relocated().at(file.digest());
  const fs::path path = file.path();
  if (fs::exists(path) &&
      (file.stamp().empty() || file.stamp() == FileStamp(path) || HasDigest(path, file.digest()))) {
    return path;
  }
  throw SourceChanged(file);
}

InputError SourceChanged(const proto::SourceFile& file) {
  return InputError("{} has changed or gone since the run began; run the recipe again",
                    file.path());
}

}  // namespace quarry
