#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "proto/source.pb.h"
#include "stages/stage.h"

namespace quarry {

// These read a data file that the job's settings name (see hub/dataset.h), no further than they
// must. Its name tells its kind and compression. They go on while `take` returns true, and return
// whether it still does. Faults in the file are InputErrors.

using Row = nlohmann::ordered_json;
// `place` names the file and the line or row, for messages.
using TakeRow = std::function<bool(const Row& row, const std::string& place)>;
// Given the columns of a Parquet file, names those to read.
using ChooseColumns = std::function<std::vector<std::string>(const std::vector<std::string>& all)>;

// Each row is an object: of Parquet, of JSONL or of a JSON array. Of any other file it is
// {"text": LINE}.
bool ReadRows(const DataPieces& pieces, const proto::SourceFile& file, const TakeRow& take,
              const ChooseColumns& choose = nullptr);

// For JSON inside a row. `is_discarded()` if the text is none.
Row ParseJson(std::string_view text, const std::string& place);

// Valid UTF-8, without a byte-order mark, and without the LF or CRLF that `ended` tells of.
using TakeLine = std::function<bool(std::string& line, bool ended, int64_t number)>;
bool ReadLines(const DataPieces& pieces, const proto::SourceFile& file, const TakeLine& take);

}  // namespace quarry
