#include "stages/calibrate/data_file.h"

#include <arrow/buffer.h>
#include <arrow/result.h>

#include <algorithm>
#include <list>

#include "hub/dataset_pieces.h"
#include "hub/digest_memo.h"

namespace quarry {
namespace {

class PiecedFile final : public arrow::io::RandomAccessFile {
 public:
  PiecedFile(int64_t size, std::function<std::string(int64_t offset)> read)
      : size_(size), read_(std::move(read)) {}

  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }
  arrow::Result<int64_t> GetSize() override { return size_; }
  arrow::Result<int64_t> Tell() const override { return position_; }

  arrow::Status Seek(int64_t position) override {
    if (position < 0 || position > size_) return arrow::Status::IOError("it points outside itself");
    position_ = position;
    return arrow::Status::OK();
  }

  arrow::Result<int64_t> Read(int64_t count, void* out) override {
    count = std::clamp<int64_t>(count, 0, size_ - position_);
    for (int64_t done = 0; done < count;) {
      const int64_t within = position_ % static_cast<int64_t>(kDatasetPieceBytes);
      const size_t copied =
          Piece(position_ - within).copy(static_cast<char*>(out) + done, count - done, within);
      if (copied == 0) throw std::runtime_error("a piece of a data file came short");
      done += copied;
      position_ += copied;
    }
    return count;
  }

  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(int64_t count) override {
    std::string bytes(std::clamp<int64_t>(count, 0, size_ - position_), '\0');
    ARROW_RETURN_NOT_OK(Read(count, bytes.data()));
    return arrow::Buffer::FromString(std::move(bytes));
  }

 private:
  const std::string& Piece(int64_t offset) {
    // The columns of a Parquet file are read side by side.
    constexpr size_t kKeptPieces = 16;
    const auto found = std::ranges::find(kept_, offset, &std::pair<int64_t, std::string>::first);
    if (found != kept_.end()) return found->second;
    if (kept_.size() == kKeptPieces) kept_.pop_front();
    return kept_.emplace_back(offset, read_(offset)).second;
  }

  int64_t size_;
  std::function<std::string(int64_t)> read_;
  int64_t position_ = 0;
  std::list<std::pair<int64_t, std::string>> kept_;
};

}  // namespace

std::shared_ptr<arrow::io::RandomAccessFile> OpenDataFile(const DataPieces& pieces,
                                                          const proto::SourceFile& file) {
  if (IsReadInPieces(file)) {
    return std::make_shared<PiecedFile>(
        file.size(), [&](int64_t offset) { return pieces.SourcePiece(file.digest(), offset); });
  }
  const auto local = std::make_shared<File>(File::Open(CheckedPath(file)));
  return std::make_shared<PiecedFile>(file.size(), [local, size = file.size()](int64_t offset) {
    return local->ReadString(offset, std::min(kDatasetPieceBytes, size - offset));
  });
}

InputError Unsound(const proto::SourceFile& file, std::string_view kind, std::string_view why) {
  return InputError("{} is not a sound {} file ({}); {}", file.name(), kind, why,
                    IsReadInPieces(file)
                        ? std::format("if it is sound on the Hub, delete assets/quarry/{} in the "
                                      "coordinator's HF_HOME",
                                      file.digest())
                        : "copy it again");
}

}  // namespace quarry
