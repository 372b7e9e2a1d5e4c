#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "stages/calibrate/rows.h"

namespace quarry {

// Takes the documents of a data file in order. Each returns whether more is wanted. `place` names
// the line or row, for messages.
struct DocumentSink {
  // Valid UTF-8. Text that is not `whole` is the start of a long document: if that is too little,
  // the sink keeps none of it, and is offered a longer start.
  std::function<bool(std::string_view text, bool whole)> text;
  std::function<bool(const std::vector<int64_t>& ids, const std::string& place)> ids;
  // Each message has a `role`. `tools` may be null.
  std::function<bool(const Row& messages, const Row& tools, const std::string& place)> chat;
};

struct DocumentFile {
  const proto::SourceFile& file;
  // Empty for the usual ones.
  std::string column;
  // Rows to pass over. A text file is one row.
  int64_t skipped_rows = 0;
  bool is_last = true;
};

// Reads as much as `sink` wants, and returns the number of the last row that it was given. Texts
// are parted by a blank line. Faults are InputErrors.
int64_t ReadDocuments(const DataPieces& pieces, const DocumentFile& input,
                      const DocumentSink& sink);

}  // namespace quarry
