#pragma once

#include <arrow/io/interfaces.h>

#include <memory>
#include <string_view>

#include "base/error.h"
#include "proto/source.pb.h"
#include "stages/stage.h"

namespace quarry {

// A local or Hub file of the job, for Arrow to read on the job's own thread.
std::shared_ptr<arrow::io::RandomAccessFile> OpenDataFile(const DataPieces& pieces,
                                                          const proto::SourceFile& file);

// Says that the file is not a sound one of its `kind`.
InputError Unsound(const proto::SourceFile& file, std::string_view kind, std::string_view why);

}  // namespace quarry
