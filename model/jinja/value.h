#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace quarry::jinja {

// Jinja would raise an error too, for these variables.
class Refusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws an InputError: what Jinja would do here is not implemented.
[[noreturn]] void Unsupported(std::string_view what);

// Throws an InputError if a text or a list would be longer than any chat needs.
void CheckLength(uint64_t length);

class Value;
struct Arguments;
using List = std::vector<Value>;
// In the order of insertion.
using Dict = std::vector<std::pair<Value, Value>>;
using Function = std::function<Value(const Arguments&)>;

// A Python object, or Jinja's `undefined`. Copies share their content.
class Value {
 public:
  // Python's types that have the content of another but behave otherwise.
  enum class Kind { kPlain, kMarkup, kTuple, kView, kGenerator, kNamespace };

  Value() = default;
  Value(std::nullptr_t) : content_(nullptr) {}
  Value(bool truth) : content_(truth) {}
  Value(int64_t number) : content_(number) {}
  Value(double number) : content_(number) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(std::string text, Kind kind = Kind::kPlain);
  Value(List list, Kind kind = Kind::kPlain);
  Value(Dict dict, Kind kind = Kind::kPlain);
  Value(Function function)
      : content_(std::make_shared<Function>(std::move(function))), is_data_(false) {}

  static Value FromJson(const nlohmann::ordered_json& json);

  Kind kind() const { return kind_; }
  bool is_undefined() const { return std::holds_alternative<std::monostate>(content_); }
  bool is_none() const { return std::holds_alternative<std::nullptr_t>(content_); }
  bool is_bool() const { return std::holds_alternative<bool>(content_); }
  bool is_float() const { return std::holds_alternative<double>(content_); }
  // As in Python, a bool is an integer.
  bool is_integer() const { return is_bool() || std::holds_alternative<int64_t>(content_); }
  bool is_number() const { return is_integer() || is_float(); }
  bool is_mapping() const { return dict() != nullptr && kind_ == Kind::kPlain; }
  // A list or a tuple.
  bool is_array() const {
    return list() != nullptr && (kind_ == Kind::kPlain || kind_ == Kind::kTuple);
  }

  // Null for a value of another type.
  const std::string* text() const { return Shared<std::string>(); }
  List* list() const { return Shared<List>(); }
  Dict* dict() const { return Shared<Dict>(); }

  // A Refusal for a value of another type.
  int64_t Integer() const;
  double Number() const;
  const std::string& Text() const;
  Value Call(const Arguments& arguments) const;

  // As Python's bool(), str(), repr(), list() and len().
  bool IsTrue() const;
  std::string Str() const;
  std::string Repr() const;
  List Items() const;
  int64_t Length() const;

  bool operator==(const Value& other) const;

  // It neither is nor holds a namespace or a function, and so cannot lead back to its holder.
  bool is_data() const { return is_data_; }

 private:
  // Counts an item of this list or dict. A loop could build one too deep or too vast to print.
  void Hold(const Value& item);

  template <typename T>
  T* Shared() const {
    const auto* own = std::get_if<std::shared_ptr<T>>(&content_);
    return own == nullptr ? nullptr : own->get();
  }

  std::variant<std::monostate, std::nullptr_t, bool, int64_t, double, std::shared_ptr<std::string>,
               std::shared_ptr<List>, std::shared_ptr<Dict>, std::shared_ptr<Function>>
      content_;
  Kind kind_ = Kind::kPlain;
  bool is_data_ = true;
  int16_t depth_ = 0;
  // With an item counted as often as it is held.
  uint64_t bytes_ = sizeof(Value);
};

struct Arguments {
  List positional;
  Dict named;

  // The values of these parameters, which have these defaults. Any other argument is unsupported.
  List Bind(const Dict& parameters) const;
};

// Null if it is not there.
Value* Find(Dict& dict, const Value& key);
void Set(Dict& dict, const Value& key, Value value);

// The options of Python's json.dumps.
struct JsonStyle {
  bool ascii = false;
  bool sorted = false;
  std::optional<std::string> indent;
  std::string comma;
  std::string colon;
};
std::string ToJson(const Value& value, const JsonStyle& style, const std::string& margin = "\n");

}  // namespace quarry::jinja
