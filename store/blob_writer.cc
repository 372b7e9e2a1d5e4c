#include "store/blob_writer.h"

namespace quarry {

void BlobWriter::Store(std::string_view chunk) {
  constexpr uint64_t kWritebackBytes = 4 << 20;
  file_.Write(end_, std::as_bytes(std::span(chunk)));
  end_ += chunk.size();
  unflushed_ += chunk.size();
  if (unflushed_ < kWritebackBytes) return;
  file_.StartWriteback();
  unflushed_ = 0;
}

void BlobWriter::Write(std::string_view chunk) {
  Store(chunk);
  hasher_.Update(chunk);
}

void BlobWriter::Wait() {
  if (hashing_.valid()) hashing_.get();
  if (storing_.valid()) storing_.get();
}

void BlobWriter::Hand(std::string chunk) {
  Wait();
  chunk_ = std::move(chunk);
  storing_ = std::async(std::launch::async, [this] { Store(chunk_); });
  hashing_ = std::async(std::launch::async, [this] { hasher_.Update(chunk_); });
}

void BlobWriter::Receive(uint64_t size, const std::function<std::string(uint64_t)>& read) {
  for (uint64_t done = 0; done < size;) {
    std::string chunk = read(done);
    if (chunk.empty()) return;
    done += chunk.size();
    Hand(std::move(chunk));
  }
}

std::string BlobWriter::Finish() {
  Wait();
  file_.StartWriteback();
  return hasher_.Finish();
}

}  // namespace quarry
