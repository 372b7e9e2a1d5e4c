#include "stages/calibrate/documents.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "hub/dataset_layout.h"

namespace quarry {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kFirstTextBytes = 1 << 18;

// The file is one document, with its line ends made LF.
void ReadText(const DataPieces& pieces, const DocumentFile& input, const DocumentSink& sink) {
  std::string text;
  size_t next_try = kFirstTextBytes;
  const bool wanted = ReadLines(pieces, input.file, [&](std::string& line, bool ended, int64_t) {
    std::ranges::replace(line, '\r', '\n');
    text += line;
    if (ended) text += '\n';
    if (text.size() < next_try) return true;
    next_try = 2 * text.size();
    return sink.text(text, /*whole=*/false);
  });
  if (!input.is_last && !text.empty()) text += "\n\n";
  if (wanted) sink.text(text, /*whole=*/true);
}

InputError NoColumn(const std::string& place, const std::string& column, const Names& all) {
  return InputError(
      "{} has {}, only {}; name the column to read, as in data: {{data: ..., column: NAME}}", place,
      column.empty() ? "none of 'text', 'messages' and 'input_ids'"
                     : std::format("no column '{}'", column),
      all.empty() ? "an empty row" : Join(all));
}

const Row& Field(const Row& row, const std::string& name) {
  static const Row kNull;
  const auto found = row.find(name);
  return found == row.end() ? kNull : *found;
}

std::vector<int64_t> Unpadded(const Row& ids, const Row& mask) {
  std::vector<int64_t> unpadded;
  for (size_t i = 0; i < ids.size(); ++i) {
    const bool padding = mask.is_array() && i < mask.size() && (mask[i] == 0 || mask[i] == false);
    if (!padding) unpadded.push_back(ids[i]);
  }
  return unpadded;
}

// ShareGPT's `from` and `value` become `role` and `content`.
Row Message(const Row& given, const std::string& place) {
  if (Field(given, "role").is_string()) return given;
  if (!Field(given, "from").is_string() || !given.contains("value")) {
    throw InputError("{}: each message needs 'role' and 'content', or 'from' and 'value'", place);
  }
  static const std::map<std::string, std::string> kRoles = {
      {"human", "user"}, {"gpt", "assistant"}, {"chatgpt", "assistant"}, {"observation", "tool"}};
  const std::string from = given["from"];
  return {{"role", kRoles.contains(from) ? kRoles.at(from) : from}, {"content", given["value"]}};
}

// Tables often hold them as JSON text.
Row Tools(const Row& given, const std::string& place) {
  if (!given.is_string()) return given;
  const auto& text = given.get_ref<const std::string&>();
  Row tools = Trim(text).empty() ? Row() : ParseJson(text, place);
  if (tools.is_discarded()) throw InputError("{}: 'tools' is not JSON", place);
  return tools;
}

// The kind of its value tells what the column is.
bool Deliver(const Row& row, const std::string& column, const std::string& place,
             const DocumentSink& sink) {
  const Row& value = Field(row, column);
  const bool is_ids = value.is_array() && std::ranges::all_of(value, &Row::is_number_integer);
  if (is_ids) return sink.ids(Unpadded(value, Field(row, "attention_mask")), place);
  if (column == "input_ids")
    throw InputError("{}: 'input_ids' must be a list of whole numbers", place);
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    return text.empty() || sink.text(text + "\n\n", /*whole=*/true);
  }
  if (!value.is_array() || !std::ranges::all_of(value, &Row::is_object)) {
    throw InputError("{}: '{}' must be a string, a list of messages or a list of token ids", place,
                     column);
  }
  Row messages = Row::array();
  for (const Row& message : value) messages.push_back(Message(message, place));
  return sink.chat(messages, Tools(Field(row, "tools"), place), place);
}

}  // namespace

int64_t ReadDocuments(const DataPieces& pieces, const DocumentFile& input,
                      const DocumentSink& sink) {
  const DataKind::Format format = KindOfData(input.file.name()).format;
  if (format < DataKind::kJson) {
    if (input.skipped_rows == 0) ReadText(pieces, input, sink);
    return 1;
  }
  Names columns = {"input_ids", "text"};
  if (format == DataKind::kParquet) std::ranges::reverse(columns);
  columns.insert(columns.end(), kChatColumns.begin(), kChatColumns.end());
  if (!input.column.empty()) columns = {input.column};

  const auto choose = [&](const Names& all) -> Names {
    const auto found = std::ranges::find_first_of(columns, all);
    if (found == columns.end()) throw NoColumn(input.file.name(), input.column, all);
    return *found == "text" ? Names{*found} : Names{*found, "attention_mask", "tools"};
  };
  int64_t number = 0;
  const auto take = [&](const Row& row, const std::string& place) {
    if (++number <= input.skipped_rows) return true;
    for (const std::string& column : columns) {
      if (!Field(row, column).is_null()) return Deliver(row, column, place, sink);
    }
    Names all;
    for (const auto& item : row.items()) all.push_back(item.key());
    if (std::ranges::find_first_of(columns, all) == columns.end())
      throw NoColumn(place, input.column, all);
    return true;
  };
  ReadRows(pieces, input.file, take, choose);
  return number;
}

}  // namespace quarry
