#include "stages/calibrate/documents.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "model/tokenizer/tokenizer.h"

namespace quarry {
namespace {

using nlohmann::json;

constexpr size_t kPieceBytes = 1 << 18;

std::string Place(const std::string& name, int64_t line) {
  return std::format("{}, line {}", name, line);
}

// Passes each line, without its end, to `take(line, had_an_end, number)` while that returns true.
template <typename Take>
void ForEachLine(const fs::path& path, const std::string& name, const Take& take) {
  std::ifstream file(path, std::ios::binary);
  file.exceptions(std::ios::badbit);
  std::string line;
  for (int64_t number = 1; std::getline(file, line); ++number) {
    if (number == 1 && line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    if (line.ends_with('\r')) line.pop_back();
    if (ValidUtf8Length(line) < line.size() || line.find('\0') != std::string::npos) {
      throw InputError("{} is not UTF-8 text; unpack it, or save it as UTF-8", Place(name, number));
    }
    if (!take(line, !file.eof(), number)) return;
  }
}

// The file is one document, with its line ends made LF.
void ReadText(const fs::path& path, const std::string& name, const DocumentSink& sink) {
  std::string text;
  size_t next_try = kPieceBytes;
  bool wanted = true;
  ForEachLine(path, name, [&](std::string& line, bool ended, int64_t) {
    std::ranges::replace(line, '\r', '\n');
    text += line;
    if (ended) text += '\n';
    if (text.size() < next_try) return true;
    next_try = 2 * text.size();
    return wanted = sink.text(text, /*whole=*/false);
  });
  if (wanted) sink.text(text, /*whole=*/true);
}

void ReadJsonLines(const fs::path& path, const std::string& name, const DocumentSink& sink) {
  ForEachLine(path, name, [&](const std::string& line, bool, int64_t number) {
    if (Trim(line).empty()) return true;
    const json row = json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!row.is_object()) {
      throw InputError(R"({} is not a JSON object; write one to a line, such as {{"text": "..."}})",
                       Place(name, number));
    }
    if (const auto ids = row.find("input_ids"); ids != row.end() && !ids->is_null()) {
      if (!ids->is_array() || !std::ranges::all_of(*ids, &json::is_number_integer)) {
        throw InputError("{}: 'input_ids' must be a list of whole numbers", Place(name, number));
      }
      const json mask = row.value("attention_mask", json());
      std::vector<int64_t> unpadded;
      for (size_t i = 0; i < ids->size(); ++i) {
        const bool padding =
            mask.is_array() && i < mask.size() && (mask[i] == 0 || mask[i] == false);
        if (!padding) unpadded.push_back((*ids)[i]);
      }
      return sink.ids(unpadded, Place(name, number));
    }
    const auto text = row.find("text");
    if (text != row.end() && text->is_null()) return true;
    if (text == row.end() || !text->is_string()) {
      throw InputError("{} has neither a string 'text' nor 'input_ids'; give each row one of them",
                       Place(name, number));
    }
    const auto& content = text->get_ref<const std::string&>();
    return content.empty() || sink.text(content + "\n\n", /*whole=*/true);
  });
}

}  // namespace

void ReadDocuments(const fs::path& path, const std::string& name, const DocumentSink& sink) {
  const std::string extension = Lower(fs::path(name).extension().string());
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") {
    ReadJsonLines(path, name, sink);
  } else if (extension == ".parquet") {
    ReadParquetTexts(path, name, [&](const std::string& text) {
      if (ValidUtf8Length(text) < text.size())
        throw InputError("{} holds text that is not UTF-8", name);
      return text.empty() || sink.text(text + "\n\n", /*whole=*/true);
    });
  } else {
    ReadText(path, name, sink);
  }
}

}  // namespace quarry
