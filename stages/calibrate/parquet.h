#pragma once

#include "stages/calibrate/rows.h"

namespace quarry {

// As ReadRows. Lists and structs become arrays and objects; times and decimals become text.
bool ReadParquetRows(const JobContext& job, const proto::SourceFile& file, const TakeRow& take,
                     const ChooseColumns& choose);

}  // namespace quarry
