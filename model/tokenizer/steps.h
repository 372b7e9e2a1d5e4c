#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace quarry {

// The "normalizer" and "pre_tokenizer" sections of tokenizer.json. A null section does nothing, and
// an unknown type is an InputError.

using Normalizer = std::function<std::string(std::string text)>;
Normalizer MakeNormalizer(const nlohmann::json& section);

// Appends the words of `text` to `words`. `first`: the text begins the whole input.
using PreTokenizer =
    std::function<void(std::string text, bool first, std::vector<std::string>& words)>;
PreTokenizer MakePreTokenizer(const nlohmann::json& section);

}  // namespace quarry
