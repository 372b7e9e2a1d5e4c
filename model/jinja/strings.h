#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace quarry::jinja {

// Python's string operations, on valid UTF-8.

// One for each code point.
std::vector<std::string_view> Characters(std::string_view text);

// Without `characters`, of white space.
std::string_view Strip(std::string_view text, bool start, bool end,
                       const std::optional<std::string>& characters = std::nullopt);

// At most `limit` times, unless that is negative. Without a separator, at runs of white space.
std::vector<std::string> Split(std::string_view text, const std::optional<std::string>& separator,
                               int64_t limit = -1);

// As repr().
std::string Quote(std::string_view text);

// The value of what stands between a literal's quotes.
std::string Unescape(std::string_view text);

}  // namespace quarry::jinja
