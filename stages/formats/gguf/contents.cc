#include "stages/formats/gguf/contents.h"

#include <ggml-cpp.h>

#include <format>

#include "base/error.h"
#include "stages/formats/gguf/types.h"
#include "store/pieces.h"

namespace quarry::gguf {
namespace {

// The bytes of a file that is stored in pieces.
StoredTensor Concatenate(const std::vector<fs::path>& paths) {
  // By where each ends.
  std::map<uint64_t, StoredTensor> pieces;
  for (uint64_t end = 0; const fs::path& path : paths) {
    const auto size = static_cast<int64_t>(fs::file_size(path));
    pieces[end += size] = {{"U8", {size}}, path};
  }
  const TensorType type{"U8", {static_cast<int64_t>(pieces.rbegin()->first)}};
  const auto read = [pieces = std::move(pieces)](uint64_t offset, std::span<std::byte> bytes) {
    for (auto piece = pieces.upper_bound(offset); !bytes.empty(); ++piece) {
      if (piece == pieces.end()) throw std::runtime_error("a GGUF file ends early");
      const uint64_t left = piece->first - offset;
      const uint64_t count = std::min<uint64_t>(left, bytes.size());
      ReadBytes(piece->second, bytes.first(count), piece->second.type.bytes() - left);
      offset += count;
      bytes = bytes.subspan(count);
    }
  };
  return {.type = type, .path = paths.front(), .decoder = std::make_shared<TensorDecoder>(read)};
}

void AddFile(const StoredTensor& whole, Contents& contents) {
  const gguf_context_ptr owner(gguf_init_from_file(whole.path.c_str(), {.no_alloc = true}));
  const gguf_context* header = owner.get();
  if (header == nullptr) throw std::runtime_error("the header of a GGUF file is damaged");
  const int64_t family = gguf_find_key(header, kArchitectureKey);
  if (family >= 0 && gguf_get_kv_type(header, family) == GGUF_TYPE_STRING)
    contents.family = gguf_get_val_str(header, family);
  for (int64_t index = 0; index < gguf_get_n_tensors(header); ++index) {
    StoredTensor bytes = whole;
    bytes.type = {"U8", {static_cast<int64_t>(gguf_get_tensor_size(header, index))}};
    bytes.offset = gguf_get_data_offset(header) + gguf_get_tensor_offset(header, index);
    if (bytes.offset + bytes.type.bytes() > whole.type.bytes())
      throw std::runtime_error("a GGUF file is cut short");
    contents.tensors[gguf_get_tensor_name(header, index)] = {
        NameOf(gguf_get_tensor_type(header, index)), {bytes}};
  }
}

}  // namespace

void RequireOneModel(const std::vector<std::string>& names) {
  // Parts end as in "-00001-of-00003.gguf".
  const auto ending = [&](size_t part) {
    return std::format("-{:05}-of-{:05}.gguf", part + 1, names.size());
  };
  const std::string& first = names.front();
  const size_t stem = first.size() - std::min(first.size(), ending(0).size());
  const bool is_part =
      first.size() >= ending(0).size() && first.substr(stem + 6).starts_with("-of-0");
  if (!is_part && names.size() == 1) return;
  for (size_t part = 0; part < names.size(); ++part) {
    if (names[part] == first.substr(0, stem) + ending(part)) continue;
    if (!is_part)
      throw InputError("it has {} GGUF files; name one that is a whole model", names.size());
    throw InputError(
        "{} is one of several parts; name a folder with all of them and no other model", first);
  }
}

Contents ReadContents(const Files& files) {
  Contents contents;
  for (const auto& [file, pieces] : GroupPieces(files)) {
    if (file.ends_with(".gguf")) AddFile(Concatenate(pieces), contents);
  }
  if (contents.family.empty()) throw std::runtime_error("a GGUF file names no architecture");
  return contents;
}

}  // namespace quarry::gguf
