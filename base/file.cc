#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <format>
#include <system_error>
#include <utility>

namespace quarry {
namespace {

[[noreturn]] void Fail(std::string_view action, const fs::path& path, int error = errno) {
  throw std::system_error(error, std::generic_category(),
                          std::format("cannot {} {}", action, path.string()));
}

}  // namespace

File::File(const fs::path& path, int flags, int mode)
    : path_(path), descriptor_(open(path.c_str(), flags | O_CLOEXEC, mode)) {
  if (descriptor_ < 0) Fail("open", path_);
}

File File::Open(const fs::path& path) { return {path, O_RDONLY}; }

File File::Create(const fs::path& path) { return {path, O_RDWR | O_CREAT | O_TRUNC}; }

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

void File::Read(uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pread(descriptor_, bytes.data(), bytes.size(), offset));
    if (count < 0) Fail("read", path_);
    if (count == 0) Fail("read past the end of", path_, ENODATA);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

std::string File::ReadString(uint64_t offset, uint64_t count) const {
  std::string content(count, '\0');
  Read(offset, std::as_writable_bytes(std::span(content)));
  return content;
}

void File::Write(uint64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pwrite(descriptor_, bytes.data(), bytes.size(), offset));
    if (count < 0) Fail("write", path_);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void File::WriteFrom(uint64_t offset, const File& other) const {
  const auto size = static_cast<off_t>(other.size());
  for (off_t from = 0, to = static_cast<off_t>(offset); from < size;) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        copy_file_range(other.descriptor_, &from, descriptor_, &to, size - from, 0));
    if (count > 0) continue;
    // The kernel does not copy between file systems, nor within every kind. A real fault recurs.
    const std::string chunk = other.ReadString(from, std::min<off_t>(size - from, 1 << 20));
    Write(to, std::as_bytes(std::span(chunk)));
    from += std::ssize(chunk);
    to += std::ssize(chunk);
  }
}

void File::Sync() const {
  if (fsync(descriptor_) != 0) Fail("sync", path_);
}

void File::StartWriteback() const { sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE); }

void File::DropFromCache() const { posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED); }

void File::Lock() const {
  if (TEMP_FAILURE_RETRY(flock(descriptor_, LOCK_EX)) != 0) Fail("lock", path_);
}

bool File::TryLock() const {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) Fail("lock", path_);
  return false;
}

uint64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) Fail("measure", path_);
  return status.st_size;
}

std::string ReadFile(const fs::path& path) {
  const File file = File::Open(path);
  return file.ReadString(0, file.size());
}

void WriteFile(const fs::path& path, std::string_view content) {
  File::Create(path).Write(0, std::as_bytes(std::span(content)));
}

std::string FileStamp(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) Fail("find", path);
  return std::format("{}-{}-{}.{}-{}.{}", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

bool IsNoRoom(const std::exception& error) {
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  return system != nullptr &&
         (system->code().value() == ENOSPC || system->code().value() == EDQUOT);
}

double FileAge(const fs::path& path) {
  std::error_code gone;
  const auto written = fs::last_write_time(path, gone);
  return gone ? 0
              : std::chrono::duration<double>(fs::file_time_type::clock::now() - written).count();
}

void RenameDurably(const fs::path& from, const fs::path& to) {
  File::Open(from).Sync();
  fs::rename(from, to);
  File::Open(fs::absolute(to).parent_path()).Sync();
}

void ReplaceFile(const fs::path& path, std::string_view content, int mode) {
  const TempFolder folder(fs::absolute(path).parent_path());
  const File file(folder.path() / "new", O_WRONLY | O_CREAT, mode);
  file.Write(0, std::as_bytes(std::span(content)));
  RenameDurably(file.path(), path);
}

TempFolder::TempFolder(const fs::path& parent) {
  std::string pattern = parent / "quarry-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) Fail("make a folder in", parent);
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace quarry
