#include <algorithm>
#include <map>
#include <optional>

#include "base/error.h"
#include "hub/digest_memo.h"
#include "model/safetensors.h"
#include "model/tokenizer/tokenizer.h"
#include "proto/calibrate.pb.h"
#include "proto/tasks.pb.h"
#include "stages/calibrate/chats.h"
#include "stages/calibrate/documents.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// Packs a stream of tokens into windows: short documents share one, and long ones fill several.
class Windows {
 public:
  explicit Windows(const proto::CalibrateTask& task)
      : task_(task),
        chats_(task),
        skipped_(size_t{task.skip()} * task.skip_tokens()),
        needed_(skipped_ + size_t{task.samples()} * task.tokens()) {}

  bool WantsMore() const { return tokens_.size() < needed_; }

  bool AddText(std::string_view text, bool whole) {
    const std::vector<int32_t> ids = tokenizer().Encode(text);
    // The last tokens of a cut text could differ from those of the whole.
    constexpr size_t kMargin = 256;
    if (!whole && tokens_.size() + ids.size() < needed_ + kMargin) return true;
    for (const int32_t id : ids) {
      BeginWindow();
      Add(id, "tokenizer.json");
    }
    return WantsMore();
  }

  bool AddIds(const std::vector<int64_t>& ids, const std::string& place) {
    for (const int64_t id : ids) Add(id, place);
    return WantsMore();
  }

  // The template says whether a chat begins with the BOS token, and so whether its windows do.
  bool AddChat(const Row& messages, const Row& tools, const std::string& place) {
    const std::vector<int32_t> ids = tokenizer().Encode(chats_.Render(messages, tools, place));
    const std::vector<int32_t>& prefix = tokenizer().prefix();
    const bool has_prefix = std::ranges::mismatch(prefix, ids).in1 == prefix.end();
    for (size_t i = 0; i < ids.size(); ++i) {
      // Some templates begin every turn with it.
      if (has_prefix && !prefix.empty() && ids[i] != prefix.front()) BeginWindow();
      Add(ids[i], "tokenizer.json");
    }
    return WantsMore();
  }

  const Chats& chats() const { return chats_; }

  std::span<const int32_t> Finish() const {
    if (tokens_.size() >= needed_) return std::span(tokens_).subspan(skipped_, needed_ - skipped_);
    chats_.BlameRefusals();
    const std::string& section = task_.section();
    std::string data = task_.data().name();
    if (!task_.more_data().empty()) data += std::format(", with {} more,", task_.more_data_size());
    if (!task_.held_out().empty()) data += " without the rows that calibration reads";
    throw InputError(
        "too little {} text: {} has {} tokens, but {} samples of {}{} need {}; give more text, or "
        "lower {}.samples or {}.tokens{}",
        section, data, tokens_.size(), task_.samples(), task_.tokens(),
        skipped_ > 0 ? std::format(" after the {} that the calibration section reserves", skipped_)
                     : "",
        needed_, section, section, section == "eval" ? ", or set eval.data or 'eval: false'" : "");
  }

 private:
  bool AtStart() const {
    const size_t size = tokens_.size();
    return size < skipped_ ? size % task_.skip_tokens() == 0
                           : (size - skipped_) % task_.tokens() == 0;
  }

  // Each begins as the model expects a text to.
  void BeginWindow() {
    if (!AtStart()) return;
    for (const int32_t id : tokenizer().prefix()) Add(id, "tokenizer.json");
  }

  void Add(int64_t id, std::string_view origin) {
    if (id < 0 || id >= task_.vocabulary()) {
      throw InputError(
          "{} gives token {}, but the model has only {}; use the model's own tokenizer", origin, id,
          task_.vocabulary());
    }
    tokens_.push_back(static_cast<int32_t>(id));
  }

  const Tokenizer& tokenizer() {
    if (tokenizer_) return *tokenizer_;
    if (!task_.has_tokenizer()) {
      throw InputError(
          "the model has no tokenizer.json; add it, or give {}.data as JSONL of input_ids",
          task_.section());
    }
    return tokenizer_.emplace(ReadFile(CheckedPath(task_.tokenizer())));
  }

  const proto::CalibrateTask& task_;
  Chats chats_;
  size_t skipped_;
  size_t needed_;
  std::optional<Tokenizer> tokenizer_;
  std::vector<int32_t> tokens_;
};

// How many rows of each file, by its digest.
using RowCounts = std::map<std::string, int64_t>;

// Reads the task's files in turn until the windows are full, and returns how far that was.
RowCounts Fill(const JobContext& job, const proto::CalibrateTask& task, RowCounts skipped,
               Windows& windows) {
  const DocumentSink sink{std::bind_front(&Windows::AddText, &windows),
                          std::bind_front(&Windows::AddIds, &windows),
                          std::bind_front(&Windows::AddChat, &windows)};
  RowCounts read;
  for (int i = 0; i <= task.more_data_size() && windows.WantsMore(); ++i) {
    const proto::SourceFile& file = i == 0 ? task.data() : task.more_data(i - 1);
    // A file that the data set has twice would give eval the text of calibration.
    if (read.contains(file.digest())) continue;
    read[file.digest()] = ReadDocuments(
        job, {file, task.column(), skipped[file.digest()], i == task.more_data_size()}, sink);
  }
  return read;
}

}  // namespace

void RunCalibrate(JobContext& job) {
  const auto task = job.Settings<proto::CalibrateTask>();
  RowCounts seen;
  for (const proto::CalibrateTask& other : task.held_out()) {
    Windows unused(other);
    for (const auto& [digest, rows] : Fill(job, other, {}, unused))
      seen[digest] = std::max(seen[digest], rows);
  }
  Windows windows(task);
  Fill(job, task, seen, windows);
  const TensorBytes tokens{{"I32", {task.samples(), task.tokens()}},
                           std::as_bytes(windows.Finish())};
  windows.chats().AddNotes(job);
  WriteSafetensors(job.Output(kTokensFile), {{"tokens", tokens}});
}

}  // namespace quarry
