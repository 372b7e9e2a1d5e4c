#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <set>

namespace quarry {

// How many weights share a scale along one axis. Shapes alone do not tell, as other tools let the
// last group be short.
class Tiling {
 public:
  Tiling() = default;
  // Learns the sizes that a quantization_config states, for whichever layers.
  explicit Tiling(const nlohmann::json& config);

  // An InputError if no size cuts `length` into `count`.
  int64_t Size(int64_t length, int64_t count) const;

 private:
  std::set<int64_t> stated_;
};

}  // namespace quarry
