#include "recipe/schema.h"

#include <nlohmann/json.hpp>

#include "proto/recipe.pb.h"
#include "recipe/keys.h"

namespace quarry {
namespace {

using google::protobuf::Descriptor;
using Field = google::protobuf::FieldDescriptor;
using Json = nlohmann::ordered_json;

Json Type(const char* name) { return {{"type", name}}; }
Json AnyOf(const std::vector<Json>& choices) { return {{"anyOf", choices}}; }
// One item may be written without the list.
Json List(const Json& item) { return AnyOf({{{"type", "array"}, {"items", item}}, item}); }

class Schema {
 public:
  explicit Schema(const Suggestions& suggestions) : suggestions_(suggestions) {}

  // With its first key required.
  Json Whole(const Descriptor& message, const std::string& path) const {
    Json schema = Object(message, path);
    schema["required"] = Json::array({message.field(0)->name()});
    return schema;
  }

 private:
  Json Object(const Descriptor& message, const std::string& path) const {
    Json schema = {{"type", "object"}, {"additionalProperties", false}};
    for (const std::string& key : Keys(message, path))
      schema["properties"][key] = AnyOf({Value(*message.FindFieldByName(key)), Type("null")});
    return schema;
  }

  // May be written as its first key's value alone.
  Json Item(const Descriptor& message) const {
    return AnyOf({Scalar(*message.field(0)), Whole(message, "")});
  }

  Json Value(const Field& field) const {
    const Descriptor* message = field.message_type();
    const std::string key(field.name());
    if (message == proto::Rules::descriptor()) return List(Item(*proto::Rule::descriptor()));
    if (field.containing_type() == proto::Data::descriptor() && key == "data")
      return List(Item(*proto::DataSource::descriptor()));
    if (field.is_repeated()) return List(message != nullptr ? Item(*message) : Scalar(field));
    if (message == nullptr) return Scalar(field);
    if (key == "publish") return AnyOf({Object(*message, key), Type("string"), Type("boolean")});
    return key == "eval" ? AnyOf({Object(*message, key), Type("boolean")}) : Object(*message, key);
  }

  Json Scalar(const Field& field) const {
    switch (field.type()) {
      case Field::TYPE_BOOL:
        return Type("boolean");
      case Field::TYPE_DOUBLE:
        return IsShare(field) ? Json{{"type", "number"}, {"minimum", 0}, {"maximum", 1}}
                              : Json{{"type", "number"}, {"exclusiveMinimum", 0}};
      case Field::TYPE_UINT64:
        return AnyOf({{{"type", "integer"}, {"minimum", 0}}, Type("string")});
      case Field::TYPE_UINT32: {
        const auto [low, high] = WholeRange(field);
        const Json number = {{"type", "integer"}, {"minimum", low}, {"maximum", high}};
        return TakesAll(field) ? AnyOf({number, {{"const", "all"}}}) : number;
      }
      default: {
        Json text = Type("string");
        if (const auto own = suggestions_.find(field.name()); own != suggestions_.end())
          text["examples"] = own->second;
        return text;
      }
    }
  }

  const Suggestions& suggestions_;
};

}  // namespace

std::string RecipeSchema(const Suggestions& suggestions) {
  Json schema = {{"$schema", "http://json-schema.org/draft-07/schema#"},
                 {"title", "Quarry recipe"}};
  schema.update(Schema(suggestions).Whole(*proto::Recipe::descriptor(), ""));
  return schema.dump(2);
}

}  // namespace quarry
