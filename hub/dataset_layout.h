#pragma once

#include <array>
#include <string>
#include <vector>

namespace quarry {

// What a data file's name says of its content.
struct DataKind {
  // In rising order of preference.
  enum Format { kUnknown, kText, kJson, kParquet };
  enum Compression { kNone, kGzip, kZstd };

  Format format = kUnknown;
  Compression compression = kNone;
};
DataKind KindOfData(const std::string& name);

// Where rows usually have a chat.
inline constexpr std::array kChatColumns = {"messages", "conversations", "conversation"};

struct DatasetLayout {
  // For messages.
  std::string id;
  // Sorted.
  std::vector<std::string> names;
  // README.md, if there is one.
  std::string card;
};

// Each may be empty.
struct DataQuery {
  // A file, a folder or a glob.
  std::string path;
  std::string config;
  std::string split;
  // Tried in turn if there is no `split`.
  std::vector<std::string> usual_splits;
};

// The files that the `datasets` library would read, in its order: by the `configs` of the card, or
// else by their names. If there are none, or a choice is left open, an InputError lists what there
// is.
std::vector<std::string> FindDataFiles(const DatasetLayout& layout, const DataQuery& query);

}  // namespace quarry
