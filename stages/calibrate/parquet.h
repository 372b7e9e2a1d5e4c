#pragma once

#include "stages/calibrate/rows.h"

namespace quarry {

// As ReadRows. Lists and structs become arrays and objects; times and decimals become text.
bool ReadParquetRows(const DataPieces& pieces, const proto::SourceFile& file, const TakeRow& take,
                     const ChooseColumns& choose);

}  // namespace quarry
