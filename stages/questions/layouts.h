#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace quarry {

// Each choice goes after the prompt and a space.
struct Question {
  std::string prompt;
  std::vector<std::string> choices;
  int64_t right = 0;
};

// A line of a task's labels file.
struct Label {
  std::string text;
  std::string place;
};

// Words a row of ARC, PIQA or HellaSwag as lm-eval does, or one with `query`, `choices` and `gold`.
// A `label` replaces the row's own answer. Faults are InputErrors that begin with the place.
Question ReadQuestion(const nlohmann::ordered_json& row, const std::string& place,
                      const std::optional<Label>& label);

// Without the Unicode white space at its end.
std::string_view StripEnd(std::string_view text);

}  // namespace quarry
