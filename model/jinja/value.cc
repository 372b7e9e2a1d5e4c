#include "model/jinja/value.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "model/jinja/strings.h"

namespace quarry::jinja {
namespace {

std::string FloatRepr(double number) {
  if (!std::isfinite(number)) Unsupported("a number that is not finite");
  const double size = std::abs(number);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 64> buffer{};
  const std::string text(
      buffer.data(), std::to_chars(buffer.begin(), buffer.end(), number,
                                   fixed ? std::chars_format::fixed : std::chars_format::scientific)
                         .ptr);
  return fixed && !text.contains('.') ? text + ".0" : text;
}

[[noreturn]] void WrongType(const Value& value, std::string_view wanted) {
  throw Refusal(std::format("the template needs {} where it gets {}", wanted,
                            value.is_undefined() ? "nothing"
                            : value.is_none()    ? "null"
                            : value.text()       ? "text"
                            : value.list()       ? "a list"
                                                 : "another kind of value"));
}

}  // namespace

void Unsupported(std::string_view what) {
  throw InputError(
      "the model's chat template uses {}, which is not implemented; give the data as 'text' or "
      "'input_ids' instead",
      what);
}

void CheckLength(uint64_t length) {
  if (length > 64 << 20) throw InputError("the model's chat template writes too much for one chat");
}

Value::Value(std::string text, Kind kind)
    : content_(std::make_shared<std::string>(std::move(text))), kind_(kind) {
  CheckLength(bytes_ += this->text()->size());
}

Value::Value(List list, Kind kind)
    : content_(std::make_shared<List>(std::move(list))), kind_(kind) {
  for (const Value& item : *this->list()) Hold(item);
}

Value::Value(Dict dict, Kind kind)
    : content_(std::make_shared<Dict>(std::move(dict))),
      kind_(kind),
      is_data_(kind != Kind::kNamespace) {
  for (const auto& [key, item] : *this->dict()) {
    Hold(key);
    Hold(item);
  }
}

void Value::Hold(const Value& item) {
  constexpr int16_t kDeepest = 256;
  if (item.depth_ == kDeepest) Unsupported("very deep values");
  depth_ = std::max<int16_t>(depth_, item.depth_ + 1);
  is_data_ &= item.is_data_;
  CheckLength(bytes_ += item.bytes_);
}

Value Value::FromJson(const nlohmann::ordered_json& json) {
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX)
    throw Refusal("a number is too large");
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_null()) return nullptr;
  if (json.is_array()) {
    List list;
    for (const auto& item : json) list.push_back(FromJson(item));
    return list;
  }
  Dict dict;
  for (const auto& [key, item] : json.items()) dict.emplace_back(key, FromJson(item));
  return dict;
}

int64_t Value::Integer() const {
  if (!is_integer()) WrongType(*this, "a whole number");
  return is_bool() ? std::get<bool>(content_) : std::get<int64_t>(content_);
}

double Value::Number() const {
  if (!is_number()) WrongType(*this, "a number");
  return is_float() ? std::get<double>(content_) : static_cast<double>(Integer());
}

const std::string& Value::Text() const {
  if (text() == nullptr) WrongType(*this, "text");
  return *text();
}

Value Value::Call(const Arguments& arguments) const {
  if (Shared<Function>() == nullptr) WrongType(*this, "a function");
  return (*Shared<Function>())(arguments);
}

bool Value::IsTrue() const {
  if (is_number()) return Number() != 0;
  if (text()) return !text()->empty();
  if (list()) return !list()->empty() || kind_ == Kind::kGenerator;
  if (is_mapping()) return !dict()->empty();
  return !is_undefined() && !is_none();
}

std::string Value::Str() const { return text() ? *text() : is_undefined() ? "" : Repr(); }

std::string Value::Repr() const {
  if (is_undefined()) return "Undefined";
  if (is_none()) return "None";
  if (is_bool()) return IsTrue() ? "True" : "False";
  if (is_integer()) return std::to_string(Integer());
  if (is_float()) return FloatRepr(Number());
  if (text() && kind_ == Kind::kPlain) return Quote(*text());
  std::vector<std::string> parts;
  if (is_array()) {
    for (const Value& item : *list()) parts.push_back(item.Repr());
    if (kind_ == Kind::kPlain) return "[" + Join(parts) + "]";
    return "(" + Join(parts) + (parts.size() == 1 ? ",)" : ")");
  }
  if (!is_mapping()) Unsupported("the printed form of a Python object");
  for (const auto& [key, item] : *dict()) parts.push_back(key.Repr() + ": " + item.Repr());
  return "{" + Join(parts) + "}";
}

List Value::Items() const {
  if (list()) return kind_ == Kind::kGenerator ? std::exchange(*list(), {}) : *list();
  List items;
  if (text()) {
    for (const std::string_view character : Characters(*text()))
      items.emplace_back(std::string(character));
  } else if (is_mapping()) {
    for (const auto& [key, item] : *dict()) items.push_back(key);
  } else if (!is_undefined()) {
    WrongType(*this, "a list");
  }
  return items;
}

int64_t Value::Length() const {
  if (kind_ == Kind::kGenerator) throw Refusal("a generator has no length");
  if (text()) return std::ssize(Characters(*text()));
  return list() ? std::ssize(*list()) : std::ssize(Items());
}

bool Value::operator==(const Value& other) const {
  if (is_integer() && other.is_integer()) return Integer() == other.Integer();
  if (is_number() && other.is_number()) return Number() == other.Number();
  if (text() && other.text()) return *text() == *other.text();
  if (kind_ == Kind::kView && other.kind_ == Kind::kView) Unsupported("a comparison of views");
  if (is_array() && other.is_array()) return kind_ == other.kind_ && *list() == *other.list();
  if (!is_mapping() || !other.is_mapping()) return content_ == other.content_;
  return dict()->size() == other.dict()->size() &&
         std::ranges::all_of(*dict(), [&](const auto& entry) {
           const Value* found = Find(*other.dict(), entry.first);
           return found != nullptr && *found == entry.second;
         });
}

List Arguments::Bind(const Dict& parameters) const {
  if (positional.size() > parameters.size()) Unsupported("a call with further arguments");
  List values = positional;
  for (size_t i = values.size(); i < parameters.size(); ++i) values.push_back(parameters[i].second);
  for (const auto& [name, value] : named) {
    const auto found =
        std::ranges::find_if(parameters, [&](auto& own) { return own.first == name; });
    if (found == parameters.end()) Unsupported("the argument " + name.Repr());
    values[found - parameters.begin()] = value;
  }
  return values;
}

Value* Find(Dict& dict, const Value& key) {
  const auto found = std::ranges::find_if(dict, [&](const auto& own) { return own.first == key; });
  return found == dict.end() ? nullptr : &found->second;
}

void Set(Dict& dict, const Value& key, Value value) {
  Value* const found = Find(dict, key);
  (found ? *found : dict.emplace_back(key, Value()).second) = std::move(value);
}

std::string ToJson(const Value& value, const JsonStyle& style, const std::string& margin) {
  if (value.is_none()) return "null";
  if (value.is_number()) return Lower(value.Repr());
  if (value.text()) return nlohmann::json(*value.text()).dump(-1, ' ', style.ascii);
  const std::string inner = style.indent ? margin + *style.indent : "";
  std::vector<std::string> parts;
  if (value.is_array()) {
    for (const Value& item : *value.list()) parts.push_back(ToJson(item, style, inner));
  } else if (value.is_mapping()) {
    Dict entries = *value.dict();
    if (style.sorted) std::ranges::sort(entries, {}, [](auto& own) { return own.first.Text(); });
    for (const auto& [key, item] : entries) {
      const Value name = key.text() ? key : Value(ToJson(key, style));
      parts.push_back(ToJson(name, style) + style.colon + ToJson(item, style, inner));
    }
  } else {
    WrongType(value, "what JSON can hold");
  }
  std::string body = Join(parts, style.comma + inner);
  if (style.indent && !parts.empty()) body = inner + body + margin;
  return value.is_array() ? "[" + body + "]" : "{" + body + "}";
}

}  // namespace quarry::jinja
