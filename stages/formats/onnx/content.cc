#include "stages/formats/onnx/content.h"

#include <nlohmann/json.hpp>

namespace quarry::onnx_export {

int64_t Content::rows() const { return LayerSet{.layers = sources}.outputs(); }

std::string Content::Name(const Layer& source, int64_t expert) const {
  std::string name = source.name;
  if (experts > 0) name.replace(name.rfind(".0.") + 1, 1, std::to_string(expert));
  return name;
}

std::string ToJson(const Content& content) {
  nlohmann::json sources = nlohmann::json::array();
  for (const Layer& source : content.sources) sources.push_back({source.name, source.outputs});
  return nlohmann::json{{"kind", content.kind},
                        {"from", sources},
                        {"experts", content.experts},
                        {"bits", content.bits}}
      .dump();
}

Content ContentFromJson(const std::string& text) {
  const nlohmann::json json = nlohmann::json::parse(text);
  Content content{.kind = json.at("kind"), .experts = json.at("experts"), .bits = json.at("bits")};
  for (const nlohmann::json& source : json.at("from"))
    content.sources.push_back({source[0], source[1]});
  return content;
}

}  // namespace quarry::onnx_export
