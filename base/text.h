#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace quarry {

// The candidate with the smallest edit distance to `word`, ignoring case. Empty if there is none.
std::string Nearest(std::string_view word, std::span<const std::string> candidates);

// "a, b, c".
std::string Join(std::span<const std::string> words, std::string_view separator = ", ");

// In decimal units, such as "269 MB" or "1.5 GB".
std::string FormatBytes(uint64_t bytes);

}  // namespace quarry
