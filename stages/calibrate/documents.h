#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace quarry {

// Takes the documents of a data file in order. Each returns whether more is wanted.
struct DocumentSink {
  // Valid UTF-8. Text that is not `whole` is the start of a long document: if that is too little,
  // the sink keeps none of it, and is offered a longer start.
  std::function<bool(std::string_view text, bool whole)> text;
  // `place` names the line or row, for messages.
  std::function<bool(const std::vector<int64_t>& ids, const std::string& place)> ids;
};

// Reads as much as `sink` wants of a text, JSONL or Parquet file, told apart by the extension of
// `name`. Documents are parted by a blank line. Faults are InputErrors.
void ReadDocuments(const fs::path& path, const std::string& name, const DocumentSink& sink);

// Passes each value of the column "text" to `take`, while that returns true.
void ReadParquetTexts(const fs::path& path, const std::string& name,
                      const std::function<bool(const std::string& text)>& take);

}  // namespace quarry
