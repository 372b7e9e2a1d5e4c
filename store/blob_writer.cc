#include "store/blob_writer.h"

namespace quarry {

void BlobWriter::Write(std::string_view chunk) {
  constexpr uint64_t kWritebackBytes = 4 << 20;
  file_.Write(end_, std::as_bytes(std::span(chunk)));
  hasher_.Update(chunk);
  end_ += chunk.size();
  if ((unflushed_ += chunk.size()) < kWritebackBytes) return;
  file_.StartWriteback();
  unflushed_ = 0;
}

void BlobWriter::Hand(std::string chunk) {
  if (writing_.valid()) writing_.get();
  writing_ = std::async(std::launch::async, [this, own = std::move(chunk)] { Write(own); });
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
  if (writing_.valid()) writing_.get();
  file_.StartWriteback();
  return hasher_.Finish();
}

}  // namespace quarry
