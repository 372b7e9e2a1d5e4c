#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace quarry {

namespace fs = std::filesystem;

// An open file. Failures throw std::system_error naming the path. Reads and writes carry their own
// offset, so threads may share one File.
class File {
 public:
  // `flags` and `mode` are those of open(2). Child processes never inherit the descriptor.
  File(const fs::path& path, int flags, int mode = 0644);
  static File Open(const fs::path& path);
  static File Create(const fs::path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  // Fills `bytes`; a file that ends early is an error.
  void Read(uint64_t offset, std::span<std::byte> bytes) const;
  std::string ReadString(uint64_t offset, uint64_t count) const;
  void Write(uint64_t offset, std::span<const std::byte> bytes) const;
  // Writes all of `other` from `offset` on; where the kernel can, not through this process.
  void WriteFrom(uint64_t offset, const File& other) const;
  void Sync() const;

  // Hints. StartWriteback lets the disk work while the caller computes, and so leaves less for a
  // later Sync to wait for.
  void StartWriteback() const;
  void DropFromCache() const;

  // An exclusive flock(2), held until the file is closed. Lock waits for it; TryLock does not.
  void Lock() const;
  bool TryLock() const;

  uint64_t size() const;
  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
  int descriptor_;
};

std::string ReadFile(const fs::path& path);
void WriteFile(const fs::path& path, std::string_view content);

// Changes whenever the file is written or replaced, so it can stand in for hashing it again.
std::string FileStamp(const fs::path& path);

// Whether the error says that a disk or a quota is full.
bool IsNoRoom(const std::exception& error);

// Seconds since the file was last written.
double FileAge(const fs::path& path);

// Syncs `from`, renames it and syncs the folder: after a crash, `to` is whole or as it was.
void RenameDurably(const fs::path& from, const fs::path& to);

// Writes a file whole or not at all, whatever other processes write there.
void ReplaceFile(const fs::path& path, std::string_view content, int mode = 0644);

// A new folder with a unique name that only its owner can enter, removed on destruction.
class TempFolder {
 public:
  explicit TempFolder(const fs::path& parent = fs::temp_directory_path());
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

}  // namespace quarry
