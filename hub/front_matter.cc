#include "hub/front_matter.h"

#include <yaml-cpp/yaml.h>

#include <sstream>

#include "base/text.h"

namespace quarry {

std::string FrontMatter(const std::string& card) {
  std::istringstream lines(card.starts_with("\xEF\xBB\xBF") ? card.substr(3) : card);
  std::string line;
  if (!std::getline(lines >> std::ws, line) || Trim(line) != "---") return "";
  for (std::string text; std::getline(lines, line); text += line + '\n') {
    if (line.starts_with("---") && Trim(line) == "---") return text;
  }
  return "";
}

std::string InheritedMetadata(const std::string& readme) {
  constexpr size_t kLongestMetadata = 1 << 20;
  constexpr size_t kLongestValue = 2000;
  YAML::Node kept;
  try {
    const YAML::Node keys = YAML::Load(FrontMatter(readme.substr(0, kLongestMetadata)));
    const auto is_text = [](const YAML::Node& node) {
      return node.IsScalar() && node.Scalar().size() <= kLongestValue;
    };
    for (const char* key : {"license", "license_name", "license_link", "language"}) {
      if (!keys.IsMap() || !keys[key]) continue;
      if (is_text(keys[key])) kept[key] = keys[key].Scalar();
      for (const auto& item : keys[key]) {
        if (keys[key].IsSequence() && is_text(item)) kept[key].push_back(item.Scalar());
      }
    }
  } catch (const YAML::Exception&) {
    return "";  // The Hub shows no licence for such a card either.
  }
  return kept.IsNull() ? "" : YAML::Dump(kept);
}

}  // namespace quarry
