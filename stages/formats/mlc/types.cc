#include "stages/formats/mlc/types.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "quant/bit_stream.h"
#include "stages/formats/mlc/rounding.h"

namespace quarry::mlc {
namespace {

constexpr std::array kTypes = {Type{"q4f16_1", 4, 32, true}, Type{"q4f32_1", 4, 32, false},
                               Type{"q3f16_1", 3, 40, true}, Type{"q8f32_1", 8, 32, false},
                               Type{"q0f16", 0, 0, true},    Type{"q0f32", 0, 0, false}};

class Groups final : public table::Encoding {
 public:
  explicit Groups(const Type& type)
      : type_(type),
        grid_(type.grid()),
        scales_(*table::FindFloatEncoding(type.half ? "F16" : "F32")) {}

  std::vector<uint64_t> RowBytes(int64_t width) const override {
    return {sizeof(uint32_t) * Slots(width) / PerWord(), scales_.RowBytes(grid_.Groups(width))[0]};
  }

  void Encode(std::span<const float> row, const float* /*importance*/,
              table::Planes to) const override {
    Work& work = WorkFor(std::ssize(row));
    RoundRow(type_, row, work.codes.data(), work.scales.data());
    Store(work.codes, work.scales, to);
  }

  void Pack(const table::TunedRow& row, table::Planes to) const override {
    Work& work = WorkFor(std::ssize(row.codes));
    std::ranges::copy(row.codes, work.codes.begin());
    Store(work.codes, {row.scales, work.scales.size()}, to);
  }

  void Decode(table::Planes from, std::span<float> row) const override {
    Work& work = WorkFor(std::ssize(row));
    scales_.Decode({from[1]}, work.scales);
    const auto* words = reinterpret_cast<const uint32_t*>(from[0]);
    if (type_.bits == 3) {
      for (size_t i = 0; i < row.size(); ++i) work.codes[i] = words[i / 10] >> (3 * (i % 10)) & 7;
    } else {
      UnpackBits(words, type_.bits, work.codes);
    }
    const int zero = grid_.middle();
    for (int64_t group = 0, i = 0; i < std::ssize(row); ++group) {
      for (const int64_t end = i + grid_.GroupSize(group, std::ssize(row)); i < end; ++i) {
        row[i] = static_cast<float>(work.codes[i] - zero) * work.scales[group];
      }
    }
  }

 private:
  struct Work {
    std::vector<uint8_t> codes;
    std::vector<float> scales;
  };

  // The thread's own, for one row. The codes past its end are zero.
  Work& WorkFor(int64_t width) const {
    thread_local Work work;
    work.codes.resize(Slots(width));
    std::fill(work.codes.begin() + width, work.codes.end(), 0);
    work.scales.resize(grid_.Groups(width));
    return work;
  }

  int64_t Slots(int64_t width) const { return grid_.Groups(width) * grid_.group_size; }
  int64_t PerWord() const { return 32 / type_.bits; }

  void Store(std::span<const uint8_t> codes, std::span<const float> scales,
             table::Planes to) const {
    scales_.Encode(scales, nullptr, {to[1]});
    auto* words = reinterpret_cast<uint32_t*>(to[0]);
    if (type_.bits != 3) return PackBits(codes, type_.bits, words);
    // No code lies across two words.
    for (size_t word = 0; word < codes.size() / 10; ++word) {
      uint32_t bits = 0;
      for (size_t i = 0; i < 10; ++i) bits |= uint32_t{codes[10 * word + i]} << (3 * i);
      words[word] = bits;
    }
  }

  const Type& type_;
  Grid grid_;
  const Encoding& scales_;
};

}  // namespace

const Type& FindType(std::string_view name) {
  std::vector<std::string> names(kTypes.size());
  std::ranges::transform(kTypes, names.begin(), &Type::name);
  return *std::ranges::find(kTypes, Choose("mlc type", name, names), &Type::name);
}

const table::Encoding& EncodingOf(const Type& type) {
  static const std::vector<Groups> kAll(kTypes.begin(), kTypes.end());
  return kAll.at(&type - kTypes.data());
}

}  // namespace quarry::mlc
