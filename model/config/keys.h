#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>

#include "base/error.h"

// Reading the keys of a config.json. Whatever is amiss is an InputError that names the key.
namespace quarry::keys {

using nlohmann::json;

inline bool Has(const json& config, const char* key) {
  return config.contains(key) && !config[key].is_null();
}

template <typename T>
T Get(const json& config, const char* key, std::optional<T> fallback = std::nullopt) {
  if (!Has(config, key)) {
    if (fallback) return *fallback;
    throw InputError("config.json lacks '{}'; restore it from the original model", key);
  }
  try {
    return config[key].get<T>();
  } catch (const json::type_error&) {
    throw InputError("config.json: '{}' cannot be {}", key, config[key].dump());
  }
}

// Empty if it is missing.
inline json Section(const json& config, const char* key) {
  return Get<json::object_t>(config, key, json::object_t());
}

inline int64_t Size(const json& config, const char* key,
                    std::optional<int64_t> fallback = std::nullopt, int64_t limit = 1 << 24) {
  const auto size = Get<int64_t>(config, key, fallback);
  if (size < 1 || size > limit) {
    throw InputError("config.json: '{}' is {}, but must be from 1 to {}", key, size, limit);
  }
  return size;
}

[[noreturn]] inline void Unimplemented(std::string_view key, const json& value,
                                       std::string_view known) {
  throw InputError(
      "config.json sets '{}' to {}, which changes the model's mathematics and is not implemented; "
      "use a model with {}",
      key, value.dump(), known);
}

inline void Require(const json& config, const char* key, const json& value) {
  if (Has(config, key) && config[key] != value) Unimplemented(key, config[key], value.dump());
}

}  // namespace quarry::keys
