#include <parquet/column_reader.h>
#include <parquet/exception.h>
#include <parquet/file_reader.h>
#include <parquet/metadata.h>

#include "base/error.h"
#include "stages/calibrate/documents.h"

namespace quarry {

void ReadParquetTexts(const fs::path& path, const std::string& name,
                      const std::function<bool(const std::string& text)>& take) {
  try {
    parquet::ReaderProperties properties;
    properties.enable_buffered_stream();
    const auto file = parquet::ParquetFileReader::OpenFile(path, /*memory_map=*/false, properties);
    const parquet::SchemaDescriptor& schema = *file->metadata()->schema();
    const int column = schema.ColumnIndex("text");
    if (column < 0 || schema.Column(column)->physical_type() != parquet::Type::BYTE_ARRAY) {
      throw InputError("{} has no string column 'text'; rename the one to use", name);
    }
    for (int group = 0; group < file->metadata()->num_row_groups(); ++group) {
      const auto reader =
          std::static_pointer_cast<parquet::ByteArrayReader>(file->RowGroup(group)->Column(column));
      while (reader->HasNext()) {
        parquet::ByteArray value;
        int16_t definition = 0;
        int16_t repetition = 0;
        int64_t present = 0;
        reader->ReadBatch(1, &definition, &repetition, &value, &present);
        if (present == 1 && !take({value.ptr, value.ptr + value.len})) return;
      }
    }
  } catch (const parquet::ParquetException& error) {
    throw InputError("{} is not a sound Parquet file ({}); copy it again", name, error.what());
  }
}

}  // namespace quarry
