#pragma once

#include <ggml.h>

#include <optional>
#include <string>
#include <string_view>

#include "stages/formats/table/table_format.h"

namespace quarry::gguf {

// What an output's `type` names.
struct FileType {
  std::string_view name;
  // As general.file_type has it.
  uint32_t number;
  // That of most matrices.
  ggml_type usual;

  bool quantizes() const { return ggml_is_quantized(usual); }
  // Its blocks have two levels of scales, which no Grid describes.
  bool is_k() const { return ggml_blck_size(usual) > 32; }
};

// In any letter case. An unknown name is an InputError.
const FileType& FindFileType(std::string_view name);

// The grids that tuned codes can be packed from, with this type's first if it has one.
std::vector<Grid> TunableGrids(ggml_type first);
// The type for a grid's bits and symmetry, if there is one.
std::optional<ggml_type> TypeFor(const Grid& grid);

// Encodings go by these names: "Q4_K".
std::string NameOf(ggml_type type);
ggml_type TypeNamed(const std::string& name);
const table::Encoding& EncodingOf(ggml_type type);

}  // namespace quarry::gguf
