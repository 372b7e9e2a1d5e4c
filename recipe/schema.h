#pragma once

#include <map>
#include <string>
#include <vector>

namespace quarry {

// Values for an editor to offer, by key.
using Suggestions = std::map<std::string, std::vector<std::string>, std::less<>>;

// The JSON Schema of a recipe in its clean spelling, such as without quotes around numbers.
std::string RecipeSchema(const Suggestions& suggestions);

}  // namespace quarry
