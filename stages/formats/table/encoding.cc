#include "stages/formats/table/encoding.h"

#include <cstring>
#include <stdexcept>

#include "model/cpu/narrow.h"

namespace quarry::table {
namespace {

class WideFloats final : public Encoding {
 public:
  std::vector<uint64_t> RowBytes(int64_t width) const override { return {sizeof(float) * width}; }

  void Encode(std::span<const float> row, const float* /*importance*/, Planes to) const override {
    std::memcpy(to[0], row.data(), row.size_bytes());
  }

  void Decode(Planes from, std::span<float> row) const override {
    std::memcpy(row.data(), from[0], row.size_bytes());
  }
};

class NarrowFloats final : public Encoding {
 public:
  explicit NarrowFloats(Narrow type) : type_(type) {}

  std::vector<uint64_t> RowBytes(int64_t width) const override {
    return {sizeof(uint16_t) * width};
  }

  void Encode(std::span<const float> row, const float* /*importance*/, Planes to) const override {
    Shorten(type_, row, reinterpret_cast<uint16_t*>(to[0]));
  }

  void Decode(Planes from, std::span<float> row) const override {
    Widen(type_, reinterpret_cast<const uint16_t*>(from[0]), row);
  }

 private:
  Narrow type_;
};

}  // namespace

void Encoding::Pack(const TunedRow& /*row*/, Planes /*to*/) const {
  throw std::logic_error("this encoding has no grid to tune on");
}

const Encoding* FindFloatEncoding(std::string_view name) {
  static const WideFloats kWide;
  static const NarrowFloats kHalves(Narrow::kHalf);
  static const NarrowFloats kBfloats(Narrow::kBfloat);
  if (name == "F32") return &kWide;
  return name == "F16" ? &kHalves : name == "BF16" ? &kBfloats : nullptr;
}

}  // namespace quarry::table
