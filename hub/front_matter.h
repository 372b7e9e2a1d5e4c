#pragma once

#include <string>

namespace quarry {

// The YAML with which a README.md on the Hub begins. Empty if it has none.
std::string FrontMatter(const std::string& card);

// The licence and languages in a source's README.md, as YAML. Empty if it states none.
std::string InheritedMetadata(const std::string& readme);

}  // namespace quarry
