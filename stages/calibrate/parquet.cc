#include "stages/calibrate/parquet.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/exception.h>
#include <parquet/file_reader.h>

#include <algorithm>

#include "model/tokenizer/tokenizer.h"
#include "stages/calibrate/data_file.h"

namespace quarry {
namespace {

// Few, so that little is read beyond the last row wanted.
constexpr int64_t kBatchRows = 32;

Row ToJson(const arrow::Array& array, int64_t i, const std::string& place);

template <typename Array>
Row Number(const arrow::Array& array, int64_t i) {
  return static_cast<const Array&>(array).Value(i);
}

template <typename Array>
Row Text(const arrow::Array& array, int64_t i, const std::string& place) {
  const std::string_view text = static_cast<const Array&>(array).GetView(i);
  if (ValidUtf8Length(text) < text.size()) throw InputError("{} is not UTF-8 text", place);
  return text;
}

template <typename Array>
Row List(const arrow::Array& array, int64_t i, const std::string& place) {
  const auto& list = static_cast<const Array&>(array);
  Row items = Row::array();
  for (int64_t item = 0; item < list.value_length(i); ++item)
    items.push_back(ToJson(*list.values(), list.value_offset(i) + item, place));
  return items;
}

Row Object(const arrow::StructArray& array, int64_t i, const std::string& place) {
  Row object = Row::object();
  for (int field = 0; field < array.num_fields(); ++field)
    object[array.type()->field(field)->name()] = ToJson(*array.field(field), i, place);
  return object;
}

Row Extension(const arrow::ExtensionArray& array, int64_t i, const std::string& place) {
  Row stored = ToJson(*array.storage(), i, place);
  if (array.extension_type()->extension_name() != "arrow.json") return stored;
  Row parsed = ParseJson(stored.get_ref<const std::string&>(), place);
  if (parsed.is_discarded()) throw InputError("{} has a JSON column that holds no JSON", place);
  return parsed;
}

Row ToJson(const arrow::Array& array, int64_t i, const std::string& place) {
  using namespace arrow;
  if (array.IsNull(i)) return nullptr;
  // clang-format off
  switch (array.type_id()) {
    case Type::BOOL: return Number<BooleanArray>(array, i);
    case Type::INT8: return Number<Int8Array>(array, i);
    case Type::INT16: return Number<Int16Array>(array, i);
    case Type::INT32: return Number<Int32Array>(array, i);
    case Type::INT64: return Number<Int64Array>(array, i);
    case Type::UINT8: return Number<UInt8Array>(array, i);
    case Type::UINT16: return Number<UInt16Array>(array, i);
    case Type::UINT32: return Number<UInt32Array>(array, i);
    case Type::UINT64: return Number<UInt64Array>(array, i);
    case Type::FLOAT: return Number<FloatArray>(array, i);
    case Type::DOUBLE: return Number<DoubleArray>(array, i);
    case Type::STRING: case Type::BINARY: return Text<BinaryArray>(array, i, place);
    case Type::LARGE_STRING: case Type::LARGE_BINARY:
      return Text<LargeBinaryArray>(array, i, place);
    case Type::STRING_VIEW: case Type::BINARY_VIEW: return Text<BinaryViewArray>(array, i, place);
    case Type::LIST: case Type::MAP: return List<ListArray>(array, i, place);
    case Type::LARGE_LIST: return List<LargeListArray>(array, i, place);
    case Type::FIXED_SIZE_LIST: return List<FixedSizeListArray>(array, i, place);
    case Type::STRUCT: return Object(static_cast<const StructArray&>(array), i, place);
    case Type::EXTENSION: return Extension(static_cast<const ExtensionArray&>(array), i, place);
    case Type::DICTIONARY: {
      const auto& coded = static_cast<const DictionaryArray&>(array);
      return ToJson(*coded.dictionary(), coded.GetValueIndex(i), place);
    }
    default: return array.GetScalar(i).ValueOrDie()->ToString();
  }
  // clang-format on
}

// The numbers of the leaves under the chosen columns.
std::vector<int> ChooseLeaves(const parquet::SchemaDescriptor& schema,
                              const ChooseColumns& choose) {
  std::vector<std::string> names(schema.group_node()->field_count());
  for (int i = 0; i < std::ssize(names); ++i) names[i] = schema.group_node()->field(i)->name();
  if (choose) names = choose(names);
  std::vector<int> leaves;
  for (int leaf = 0; leaf < schema.num_columns(); ++leaf) {
    if (std::ranges::count(names, schema.GetColumnRoot(leaf)->name()) > 0) leaves.push_back(leaf);
  }
  return leaves;
}

std::unique_ptr<parquet::arrow::FileReader> Open(const DataPieces& pieces,
                                                 const proto::SourceFile& file) {
  // A page at a time: a row group can be a whole file.
  parquet::ReaderProperties pages;
  pages.enable_buffered_stream();
  pages.set_page_checksum_verification(true);
  parquet::ArrowReaderProperties rows(/*use_threads=*/false);
  rows.set_pre_buffer(false);
  rows.set_batch_size(kBatchRows);
  rows.set_arrow_extensions_enabled(true);
  PARQUET_ASSIGN_OR_THROW(
      auto reader, parquet::arrow::FileReader::Make(
                       arrow::system_memory_pool(),
                       parquet::ParquetFileReader::Open(OpenDataFile(pieces, file), pages), rows));
  return reader;
}

}  // namespace

bool ReadParquetRows(const DataPieces& pieces, const proto::SourceFile& file, const TakeRow& take,
                     const ChooseColumns& choose) {
  try {
    const auto reader = Open(pieces, file);
    const std::vector<int> leaves =
        ChooseLeaves(*reader->parquet_reader()->metadata()->schema(), choose);
    int64_t number = 0;
    for (int group = 0; group < reader->num_row_groups(); ++group) {
      PARQUET_ASSIGN_OR_THROW(const auto batches, reader->GetRecordBatchReader({group}, leaves));
      for (auto next : *batches) {
        PARQUET_ASSIGN_OR_THROW(const auto batch, std::move(next));
        PARQUET_ASSIGN_OR_THROW(const auto rows, batch->ToStructArray());
        for (int64_t i = 0; i < rows->length(); ++i) {
          const std::string place = std::format("{}, row {}", file.name(), ++number);
          if (!take(Object(*rows, i, place), place)) return false;
        }
      }
    }
    return true;
  } catch (const parquet::ParquetException& error) {
    throw Unsound(file, "Parquet", error.what());
  }
}

}  // namespace quarry
