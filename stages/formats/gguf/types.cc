#include "stages/formats/gguf/types.h"

#include <cctype>
#include <cstring>

#include "base/text.h"
#include "model/minifloat.h"

namespace quarry::gguf {
namespace {

constexpr std::array kFileTypes = {
    FileType{"Q4_0", 2, GGML_TYPE_Q4_0},    FileType{"Q4_1", 3, GGML_TYPE_Q4_1},
    FileType{"Q8_0", 7, GGML_TYPE_Q8_0},    FileType{"Q4_K_M", 15, GGML_TYPE_Q4_K},
    FileType{"Q5_K_M", 17, GGML_TYPE_Q5_K}, FileType{"Q6_K", 18, GGML_TYPE_Q6_K},
    FileType{"F16", 1, GGML_TYPE_F16},      FileType{"BF16", 32, GGML_TYPE_BF16},
    FileType{"F32", 0, GGML_TYPE_F32}};

constexpr int64_t kBlock = 32;

// llama.cpp's own Q8_0 never has the level -128, which its kernels could not negate.
constexpr auto kTunable = std::to_array<std::pair<ggml_type, Grid>>(
    {{GGML_TYPE_Q4_0, {.bits = 4, .group_size = kBlock}},
     {GGML_TYPE_Q4_1, {.bits = 4, .group_size = kBlock, .symmetric = false}},
     {GGML_TYPE_Q8_0, {.bits = 8, .group_size = kBlock, .balanced = true}}});

class Blocks final : public table::Encoding {
 public:
  explicit Blocks(ggml_type type) : type_(type) {}

  std::vector<uint64_t> RowBytes(int64_t width) const override {
    return {ggml_row_size(type_, width)};
  }

  void Encode(std::span<const float> row, const float* importance,
              table::Planes to) const override {
    ggml_quantize_chunk(type_, row.data(), to[0], 0, 1, std::ssize(row), importance);
  }

  void Pack(const table::TunedRow& row, table::Planes to) const override {
    auto* bytes = reinterpret_cast<uint8_t*>(to[0]);
    const auto put_half = [&](float value) {
      const uint16_t half = EncodeHalf(value);
      std::memcpy(std::exchange(bytes, bytes + sizeof(half)), &half, sizeof(half));
    };
    for (size_t block = 0; block < row.codes.size() / kBlock; ++block) {
      const uint8_t* codes = &row.codes[block * kBlock];
      const uint8_t zero = row.zeros[block];
      put_half(row.scales[block]);
      if (type_ == GGML_TYPE_Q4_1) put_half(-row.scales[block] * static_cast<float>(zero));
      if (type_ == GGML_TYPE_Q8_0) {
        for (int i = 0; i < kBlock; ++i) *bytes++ = codes[i] - zero;
      } else {
        for (int i = 0; i < kBlock / 2; ++i) *bytes++ = codes[i] | codes[i + kBlock / 2] << 4;
      }
    }
  }

  void Decode(table::Planes from, std::span<float> row) const override {
    ggml_get_type_traits(type_)->to_float(from[0], row.data(), std::ssize(row));
  }

  double cost() const override { return ggml_blck_size(type_) > kBlock ? 5000 : 300; }

 private:
  ggml_type type_;
};

}  // namespace

const FileType& FindFileType(std::string_view name) {
  std::vector<std::string> names(kFileTypes.size());
  std::ranges::transform(kFileTypes, names.begin(), &FileType::name);
  return *std::ranges::find(kFileTypes, Choose("gguf type", name, names), &FileType::name);
}

std::vector<Grid> TunableGrids(ggml_type first) {
  std::vector<Grid> grids;
  for (const auto& [type, grid] : kTunable)
    grids.insert(type == first ? grids.begin() : grids.end(), grid);
  return grids;
}

std::optional<ggml_type> TypeFor(const Grid& grid) {
  for (const auto& [type, own] : kTunable) {
    if (!grid.is_float() && grid.bits == own.bits && grid.symmetric == own.symmetric) return type;
  }
  return std::nullopt;
}

std::string NameOf(ggml_type type) {
  std::string name = ggml_type_name(type);
  for (char& letter : name) letter = static_cast<char>(std::toupper(letter));
  return name;
}

ggml_type TypeNamed(const std::string& name) {
  for (int number = 0; number < GGML_TYPE_COUNT; ++number) {
    const auto type = static_cast<ggml_type>(number);
    const bool can_be_read =
        type == GGML_TYPE_F32 || ggml_get_type_traits(type)->to_float != nullptr;
    if (can_be_read && NameOf(type) == name) return type;
  }
  throw std::runtime_error("unknown type of tensor " + name);
}

const table::Encoding& EncodingOf(ggml_type type) {
  static const std::vector<Blocks> kAll = [] {
    std::vector<Blocks> all;
    all.reserve(GGML_TYPE_COUNT);
    for (int own = 0; own < GGML_TYPE_COUNT; ++own) all.emplace_back(static_cast<ggml_type>(own));
    return all;
  }();
  return ggml_is_quantized(type) ? kAll[type] : *table::FindFloatEncoding(NameOf(type));
}

}  // namespace quarry::gguf
