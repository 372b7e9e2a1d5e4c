#include "stages/calibrate/rows.h"

#include <arrow/io/compressed.h>
#include <arrow/util/compression.h>

#include "base/error.h"
#include "base/json_depth.h"
#include "base/text.h"
#include "hub/dataset_layout.h"
#include "model/tokenizer/tokenizer.h"
#include "stages/calibrate/data_file.h"
#include "stages/calibrate/parquet.h"

namespace quarry {
namespace {

constexpr size_t kLongestRow = 256 << 20;
constexpr std::string_view kSpace = " \t\r\n";

// A file's content, unpacked and without a byte-order mark.
class Stream {
 public:
  Stream(const DataPieces& pieces, const proto::SourceFile& file) : file_(file) {
    input_ = OpenDataFile(pieces, file);
    const DataKind::Compression compression = KindOfData(name()).compression;
    if (compression != DataKind::kNone) {
      codec_ = Checked(arrow::util::Codec::Create(
          compression == DataKind::kGzip ? arrow::Compression::GZIP : arrow::Compression::ZSTD));
      input_ = Checked(arrow::io::CompressedInputStream::Make(codec_.get(), input_));
    }
    if (Ahead().starts_with("\xEF\xBB\xBF")) Skip(3);
  }

  std::string name() const { return std::string(file_.name()); }

  // Some of what comes next; nothing only at the end.
  std::string_view Ahead() {
    constexpr int64_t kBufferBytes = 1 << 16;
    if (used_ == buffer_.size()) {
      buffer_.resize(kBufferBytes);
      buffer_.resize(Checked(input_->Read(kBufferBytes, buffer_.data())));
      used_ = 0;
    }
    return std::string_view(buffer_).substr(used_);
  }

  void Skip(size_t count) { used_ += count; }

  // Takes all before the first byte for which `is_end` holds, or else all that is left.
  template <typename IsEnd>
  std::string TakeUntil(IsEnd is_end) {
    std::string text;
    while (!Ahead().empty()) {
      const std::string_view ahead = Ahead();
      const size_t count = std::ranges::find_if(ahead, std::ref(is_end)) - ahead.begin();
      text += ahead.substr(0, count);
      Skip(count);
      if (text.size() > kLongestRow) {
        throw InputError("{} has a line or row of over {}; split it", name(),
                         FormatBytes(kLongestRow));
      }
      if (count < ahead.size()) break;
    }
    return text;
  }

 private:
  template <typename T>
  T Checked(arrow::Result<T> result) const {
    if (!result.ok()) throw Unsound(file_, "compressed", result.status().message());
    return std::move(result).ValueUnsafe();
  }

  const proto::SourceFile& file_;
  std::unique_ptr<arrow::util::Codec> codec_;
  std::shared_ptr<arrow::io::InputStream> input_;
  std::string buffer_;
  size_t used_ = 0;
};

std::string LinePlace(const std::string& name, int64_t number) {
  return std::format("{}, line {}", name, number);
}

bool ForEachLine(Stream& stream, const TakeLine& take) {
  for (int64_t number = 1; !stream.Ahead().empty(); ++number) {
    std::string line = stream.TakeUntil([](char c) { return c == '\n'; });
    const bool ended = !stream.Ahead().empty();
    if (ended) stream.Skip(1);
    if (line.ends_with('\r')) line.pop_back();
    if (ValidUtf8Length(line) < line.size() || line.contains('\0')) {
      throw InputError("{} is not UTF-8 text; unpack it, or save it as UTF-8",
                       LinePlace(stream.name(), number));
    }
    if (!take(line, ended, number)) return false;
  }
  return true;
}

Row ParseRow(const std::string& text, const std::string& place) {
  Row row = ParseJson(text, place);
  if (row.is_object()) return row;
  const std::string_view advice =
      text.contains("}\r{")          ? "end each line with LF, not with CR alone"
      : text.starts_with("```")      ? "remove the lines of ``` that came with it"
      : !Trim(text).starts_with('{') ? R"(write one to a line, such as {"text": "..."})"
                                     : "write each on one line, with no comma after a last item";
  throw InputError("{} is not a JSON object; {}", place, advice);
}

// Finds the comma or bracket after an element of an array.
struct EndOfElement {
  bool operator()(char c) {
    if (in_string) {
      in_string = escaped || c != '"';
      escaped = !escaped && c == '\\';
      return false;
    }
    if (depth == 0 && (c == ',' || c == ']')) return true;
    in_string = c == '"';
    if (c == '[' || c == '{') ++depth;
    if (c == ']' || c == '}') --depth;
    return false;
  }

  int64_t depth = 0;
  bool in_string = false;
  bool escaped = false;
};

bool ReadArray(Stream& stream, const TakeRow& take) {
  stream.TakeUntil([](char c) { return c == '['; });
  for (int64_t number = 1; !stream.Ahead().starts_with(']'); ++number) {
    if (stream.Ahead().empty())
      throw InputError("{} ends before its JSON array does; copy it again", stream.name());
    stream.Skip(1);
    const std::string text = stream.TakeUntil(EndOfElement());
    if (Trim(text).empty()) continue;
    const std::string place = std::format("{}, row {}", stream.name(), number);
    if (!take(ParseRow(text, place), place)) return false;
  }
  stream.Skip(1);
  if (!Trim(stream.Ahead()).empty()) {
    throw InputError("{} goes on after its JSON array; write one array, or one object to a line",
                     stream.name());
  }
  return true;
}

}  // namespace

Row ParseJson(std::string_view text, const std::string& place) {
  RequireShallowJson(text, place);
  return Row::parse(text, nullptr, /*allow_exceptions=*/false);
}

bool ReadLines(const DataPieces& pieces, const proto::SourceFile& file, const TakeLine& take) {
  Stream stream(pieces, file);
  return ForEachLine(stream, take);
}

bool ReadRows(const DataPieces& pieces, const proto::SourceFile& file, const TakeRow& take,
              const ChooseColumns& choose) {
  const std::string& name = file.name();
  const DataKind::Format format = KindOfData(name).format;
  if (format == DataKind::kParquet) return ReadParquetRows(pieces, file, take, choose);
  Stream stream(pieces, file);
  const std::string_view start = stream.Ahead();
  const size_t first = start.find_first_not_of(kSpace);
  if (format == DataKind::kJson && first < start.size() && start[first] == '[')
    return ReadArray(stream, take);
  return ForEachLine(stream, [&](const std::string& line, bool, int64_t number) {
    const std::string place = LinePlace(name, number);
    if (format != DataKind::kJson) return take({{"text", line}}, place);
    return Trim(line).empty() || take(ParseRow(line, place), place);
  });
}

}  // namespace quarry
