#include "stages/formats/checkpoint/tiling.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace quarry {

Tiling::Tiling(const nlohmann::json& config) {
  const nlohmann::json flat = config.flatten();
  for (const auto& [path, value] : flat.items()) {
    const bool is_size = path.ends_with("/group_size") || path.contains("/block_structure/");
    if (is_size && value.is_number_integer() && value > 0) stated_.insert(value.get<int64_t>());
  }
}

int64_t Tiling::Size(int64_t length, int64_t count) const {
  if (count < 1 || count > length)
    throw InputError("a layer has {} scales along {}", count, length);
  const bool is_even = length % count == 0;
  if (count == 1 || (is_even && stated_.contains(length / count))) return length / count;
  for (const int64_t size : stated_) {
    if ((length - 1) / size + 1 == count) return size;
  }
  if (is_even) return length / count;
  throw InputError("no group size of its config gives {} scales along {}", count, length);
}

}  // namespace quarry
