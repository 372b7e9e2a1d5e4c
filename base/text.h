#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace quarry {

// The candidate with the smallest edit distance to `word`, ignoring case. Empty if there is none.
std::string Nearest(std::string_view word, std::span<const std::string> candidates);

// The candidate that `word` spells in any letter case. Otherwise an InputError, which calls the
// word an unknown `what` and lists the candidates.
std::string Choose(std::string_view what, std::string_view word,
                   std::span<const std::string> candidates);

// "a, b, c".
std::string Join(std::span<const std::string> words, std::string_view separator = ", ");

// With ASCII letters in lower case.
std::string Lower(std::string_view text);

// Without the white space at either end.
std::string_view Trim(std::string_view text);

// A variable's value; nothing if it is unset or empty.
std::optional<std::string> GetEnv(const char* name);

// `path` with a leading ~ replaced by the user's home folder.
std::string ExpandHome(const std::string& path);

// In decimal units, such as "269 MB" or "1.5 GB".
std::string FormatBytes(uint64_t bytes);

}  // namespace quarry
