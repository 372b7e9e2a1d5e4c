#pragma once

#include <functional>
#include <future>
#include <string>

#include "base/digest.h"
#include "base/file.h"

namespace quarry {

// Writes and hashes bytes as they arrive.
class BlobWriter {
 public:
  explicit BlobWriter(File file, uint64_t start = 0) : file_(std::move(file)), end_(start) {}

  void Write(std::string_view chunk);
  // The same in the background, while the caller gets the next chunk.
  void Hand(std::string chunk);
  // Hands it `size` bytes, which `read` gives from an offset.
  void Receive(uint64_t size, const std::function<std::string(uint64_t offset)>& read);

  // The SHA-256 of all that was written.
  std::string Finish();

 private:
  void Store(std::string_view chunk);
  void Wait();

  File file_;
  uint64_t end_;
  uint64_t unflushed_ = 0;
  Hasher hasher_;
  // The one in hand.
  std::string chunk_;
  std::future<void> storing_;
  std::future<void> hashing_;
};

}  // namespace quarry
