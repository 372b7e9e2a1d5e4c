#include "model/jinja/operators.h"

#include <algorithm>
#include <format>

#include "model/jinja/library.h"

namespace quarry::jinja {
namespace {

using Kind = Value::Kind;

Value OnIntegers(std::string_view sign, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflows = false;
  if (sign == "+") overflows = __builtin_add_overflow(a, b, &result);
  if (sign == "-") overflows = __builtin_sub_overflow(a, b, &result);
  if (sign == "*") overflows = __builtin_mul_overflow(a, b, &result);
  if (overflows || a == INT64_MIN) Unsupported("an integer of over 64 bits");
  if (sign != "//" && sign != "%") return result;
  // Python rounds down.
  const int64_t past = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
  return sign == "//" ? a / b - past : a % b + past * b;
}

Value OnNumbers(std::string_view sign, const Value& left, const Value& right) {
  const double a = left.Number();
  const double b = right.Number();
  if (b == 0 && (sign == "/" || sign == "//" || sign == "%"))
    throw Refusal("the template divides by zero");
  if (sign == "/") return a / b;
  if (!left.is_float() && !right.is_float())
    return OnIntegers(sign, left.Integer(), right.Integer());
  if (sign == "//" || sign == "%") Unsupported(std::format("'{}' on a fraction", sign));
  return sign == "+" ? a + b : sign == "-" ? a - b : a * b;
}

// Text that is added to what the filter `safe` has marked is escaped as for HTML.
Value AddTexts(const Value& left, const Value& right) {
  if (left.kind() == right.kind()) return {left.Text() + right.Text(), left.kind()};
  std::string sum;
  for (const Value* part : {&left, &right}) {
    for (const char c : part->Text()) {
      constexpr std::array kEntities = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
      const size_t entity = std::string_view("&<>'\"").find(c);
      part->kind() == Kind::kMarkup || entity == std::string::npos ? sum += c
                                                                   : sum += kEntities.at(entity);
    }
  }
  return {sum, Kind::kMarkup};
}

Value Repeat(const Value& value, int64_t times) {
  if (!value.text()) Unsupported("a repeated list");
  times = std::max<int64_t>(times, 0);
  CheckLength(times);
  CheckLength(times * value.Text().size());
  std::string text;
  for (; times > 0; --times) text += value.Text();
  return {text, value.kind()};
}

void CheckDefined(const Value& value, const Value& key) {
  if (value.is_undefined())
    throw Refusal(
        std::format("the template looks for {} in something that is missing", key.Repr()));
}

// Undefined if there is none.
Value OwnItem(const Value& value, const Value& key) {
  if (value.dict()) {
    const Value* found = Find(*value.dict(), key);
    return found ? *found : Value();
  }
  if (!key.is_integer()) return {};
  if (value.kind() == Kind::kView) Unsupported("an item of a view or a range");
  if (!value.text() && !value.is_array()) return {};
  const List characters = value.text() ? value.Items() : List();
  const List& items = value.text() ? characters : *value.list();
  const int64_t index = key.Integer() + (key.Integer() < 0 ? std::ssize(items) : 0);
  return index >= 0 && index < std::ssize(items) ? items[index] : Value();
}

}  // namespace

Value Calculate(std::string_view sign, const Value& left, const Value& right) {
  if (sign == "~") return left.Str() + right.Str();
  if (sign == "+" && left.text()) return AddTexts(left, right);
  if (sign == "+" && left.is_array() && right.is_array() && left.kind() == right.kind()) {
    List both = *left.list();
    both.insert(both.end(), right.list()->begin(), right.list()->end());
    return {both, left.kind()};
  }
  if (sign == "*" && (left.text() || left.list())) return Repeat(left, right.Integer());
  if (sign == "*" && (right.text() || right.list())) return Repeat(right, left.Integer());
  if (sign == "%" && left.text()) Unsupported("formatting with '%'");
  return OnNumbers(sign, left, right);
}

bool Compare(std::string_view sign, const Value& left, const Value& right) {
  if (sign == "==" || sign == "!=") return (left == right) == (sign == "==");
  if (sign == "in") {
    if (right.text()) return right.Text().contains(left.Text());
    return std::ranges::count(right.Items(), left) > 0;
  }
  if (left.list() && right.list()) Unsupported("the order of lists");
  const std::partial_ordering order =
      left.text() ? left.Text() <=> right.Text() : left.Number() <=> right.Number();
  return std::is_eq(order) ? sign.ends_with('=') : sign.starts_with(std::is_lt(order) ? '<' : '>');
}

Value Attribute(const Value& value, const std::string& name) {
  CheckDefined(value, name);
  const std::optional<Value> method = Method(value, name);
  return method ? *method : OwnItem(value, name);
}

Value Item(const Value& value, const Value& key) {
  CheckDefined(value, key);
  Value item = OwnItem(value, key);
  return item.is_undefined() && key.text() ? Method(value, key.Text()).value_or(item) : item;
}

Value Slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (value.kind() == Kind::kView) Unsupported("a slice of a view or a range");
  if (!value.text() && !value.is_array()) throw Refusal("the template slices what is no list");
  const List items = value.Items();
  const int64_t size = std::ssize(items);
  const int64_t stride = step.is_none() ? 1 : std::clamp(step.Integer(), -size - 1, size + 1);
  if (stride == 0) throw Refusal("the template slices in steps of zero");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = size + low;
  const auto bound = [&](const Value& given, int64_t usual) {
    if (given.is_none()) return usual;
    return std::clamp(given.Integer() + (given.Integer() < 0 ? size : 0), low, high);
  };
  List part;
  const int64_t end = bound(stop, stride > 0 ? high : low);
  for (int64_t i = bound(start, stride > 0 ? low : high); stride > 0 ? i < end : i > end;
       i += stride) {
    part.push_back(items[i]);
  }
  if (!value.text()) return {part, value.kind()};
  std::string text;
  for (const Value& character : part) text += character.Text();
  return {text, value.kind()};
}

}  // namespace quarry::jinja
