#include "model/jinja/library.h"

#include <algorithm>
#include <format>
#include <map>

#include "base/text.h"
#include "model/jinja/operators.h"
#include "model/jinja/strings.h"

namespace quarry::jinja {
namespace {

using Kind = Value::Kind;

// `run` is given the values of the parameters.
struct Builtin {
  Dict parameters;
  std::function<Value(const Value& self, const List& a)> run;
};
using Builtins = std::map<std::string, Builtin>;

Value Run(const Builtins& table, std::string_view kind, const std::string& name, const Value& self,
          const Arguments& arguments) {
  const auto found = table.find(name);
  if (found == table.end()) Unsupported(std::format("the {} '{}'", kind, name));
  return found->second.run(self, arguments.Bind(found->second.parameters));
}

std::optional<std::string> TextOrNone(const Value& value) {
  return value.is_none() ? std::nullopt : std::optional(value.Text());
}

// The first `upper` letters in upper case, and the others in lower.
std::string Recased(const std::string& text, size_t upper) {
  if (std::ranges::any_of(text, [](char c) { return (c & 0x80) != 0; }))
    Unsupported("a change of case beyond ASCII");
  std::string recased = Lower(text);
  for (size_t i = 0; i < std::min(upper, text.size()); ++i)
    recased[i] = static_cast<char>(std::toupper(recased[i]));
  return recased;
}

Builtin Stripper(bool start, bool end) {
  return {{{"chars", nullptr}}, [=](const Value& self, const List& a) {
            return std::string(Strip(self.Text(), start, end, TextOrNone(a[0])));
          }};
}

Builtin Recaser(size_t upper) {
  return {{}, [=](const Value& self, const List&) { return Recased(self.Text(), upper); }};
}

Builtin EndTest(bool start) {
  return {{{"part", {}}}, [=](const Value& self, const List& a) {
            return std::ranges::any_of(a[0].kind() == Kind::kTuple ? a[0].Items() : a,
                                       [&](const Value& part) {
                                         return start ? self.Text().starts_with(part.Text())
                                                      : self.Text().ends_with(part.Text());
                                       });
          }};
}

std::string JoinItems(const List& items, const std::string& separator, bool any_type) {
  std::string text;
  for (const Value& item : items) {
    if (&item != items.data()) text += separator;
    text += any_type ? item.Str() : item.Text();
    CheckLength(text.size());
  }
  return text;
}

List SplitText(const Value& text, const Value& separator, const Value& limit) {
  const std::vector<std::string> parts = Split(text.Text(), TextOrNone(separator), limit.Integer());
  return {parts.begin(), parts.end()};
}

const Builtins& TextMethods() {
  static const Builtins kMethods = {
      {"strip", Stripper(true, true)},
      {"lstrip", Stripper(true, false)},
      {"rstrip", Stripper(false, true)},
      {"lower", Recaser(0)},
      {"capitalize", Recaser(1)},
      {"upper", Recaser(SIZE_MAX)},
      {"startswith", EndTest(true)},
      {"endswith", EndTest(false)},
      {"split",
       {{{"sep", nullptr}, {"maxsplit", int64_t{-1}}},
        [](const Value& self, const List& a) { return SplitText(self, a[0], a[1]); }}},
      {"replace",
       {{{"old", {}}, {"new", {}}, {"count", int64_t{-1}}},
        [](const Value& self, const List& a) {
          return JoinItems(SplitText(self, a[0].Text(), a[2]), a[1].Text(), false);
        }}},
      {"join", {{{"items", {}}}, [](const Value& self, const List& a) {
                  return JoinItems(a[0].Items(), self.Text(), false);
                }}}};
  return kMethods;
}

List Entries(const Value& value) {
  if (!value.is_mapping()) throw Refusal("the template needs an object where it gets none");
  List entries;
  for (const auto& [key, item] : *value.dict()) entries.emplace_back(List{key, item}, Kind::kTuple);
  return entries;
}

const Builtins& DictMethods() {
  static const Builtins kMethods = {
      {"items", {{}, [](const Value& self, auto&) { return Value(Entries(self), Kind::kView); }}},
      {"keys", {{}, [](const Value& self, auto&) { return Value(self.Items(), Kind::kView); }}},
      {"values",
       {{},
        [](const Value& self, auto&) {
          List values;
          for (const auto& [key, item] : *self.dict()) values.push_back(item);
          return Value(values, Kind::kView);
        }}},
      {"get", {{{"key", {}}, {"default", nullptr}}, [](const Value& self, const List& a) {
                 const Value* found = Find(*self.dict(), a[0]);
                 return found ? *found : a[1];
               }}}};
  return kMethods;
}

bool IsAmong(const std::string& name, std::string_view names) {
  return !name.contains(' ') && names.contains(" " + name + " ");
}

Value Dump(const Value& self, const List& a) {
  JsonStyle style{.ascii = a[0].IsTrue(), .sorted = a[3].IsTrue(), .comma = ", ", .colon = ": "};
  if (!a[1].is_none()) {
    style.indent = (a[1].text() ? a[1] : Calculate("*", " ", a[1])).Text();
    style.comma = ",";
  }
  if (!a[2].is_none()) {
    style.comma = Item(a[2], int64_t{0}).Text();
    style.colon = Item(a[2], int64_t{1}).Text();
  }
  return ToJson(self, style);
}

Value SortByKey(const Value& self, const List& a) {
  List entries = Entries(self);
  std::ranges::stable_sort(entries, {}, [&](const Value& entry) {
    const Value& key = entry.list()->front();
    if (!key.text()) Unsupported("sorting by keys that are not text");
    return a[0].IsTrue() ? key.Text() : Recased(key.Text(), 0);
  });
  return entries;
}

// `path` may be "a.b".
Value Follow(Value value, const Value& path) {
  if (!path.text()) return Item(value, path);
  for (const std::string& step : Split(path.Text(), ".")) {
    if (step.find_first_of("0123456789") == 0) Unsupported("a number in an attribute's path");
    value = Item(value, step);
  }
  return value;
}

Arguments After(Arguments arguments, int64_t count) {
  arguments.positional.erase(arguments.positional.begin(), arguments.positional.begin() + count);
  return arguments;
}

// select, reject, selectattr or rejectattr.
Value Select(const std::string& name, const Value& value, const Arguments& arguments) {
  const List& a = arguments.positional;
  const int64_t test = name.ends_with("attr") ? 1 : 0;
  if (std::ssize(a) < test) throw Refusal(name + " needs an attribute");
  List chosen;
  for (const Value& item : value.IsTrue() ? value.Items() : List()) {
    const Value subject = test == 1 ? Follow(item, a[0]) : item;
    const bool passes = std::ssize(a) == test
                            ? subject.IsTrue()
                            : Test(a[test].Text(), subject, After(arguments, test + 1));
    if (passes == name.starts_with("select")) chosen.push_back(item);
  }
  return {chosen, Kind::kGenerator};
}

Value Map(const Value& value, const Arguments& arguments) {
  List mapped;
  for (const Value& item : value.IsTrue() ? value.Items() : List()) {
    mapped.push_back(arguments.positional.empty()
                         ? Follow(item, arguments.Bind({{"attribute", {}}})[0])
                         : Filter(arguments.positional[0].Text(), item, After(arguments, 1)));
  }
  return {mapped, Kind::kGenerator};
}

Value End(const Value& value, bool first) {
  if (value.kind() == Kind::kGenerator && !first) throw Refusal("a generator has no last item");
  const List items = value.Items();
  if (items.empty()) return {};
  if (value.kind() == Kind::kGenerator) value.list()->assign(items.begin() + 1, items.end());
  return first ? items.front() : items.back();
}

const Builtins& Filters() {
  const auto length = [](const Value& self, auto&) { return self.Length(); };
  const auto fallback = [](const Value& self, const List& a) {
    return self.is_undefined() || (a[1].IsTrue() && !self.IsTrue()) ? a[0] : self;
  };
  static const Builtins kFilters = {
      {"length", {{}, length}},
      {"count", {{}, length}},
      {"default", {{{"default_value", ""}, {"boolean", false}}, fallback}},
      {"d", {{{"default_value", ""}, {"boolean", false}}, fallback}},
      {"string", {{}, [](const Value& self, auto&) { return self.text() ? self : self.Str(); }}},
      {"safe", {{}, [](const Value& self, auto&) { return Value(self.Str(), Kind::kMarkup); }}},
      {"list", {{}, [](const Value& self, auto&) { return self.Items(); }}},
      {"first", {{}, [](const Value& self, auto&) { return End(self, true); }}},
      {"last", {{}, [](const Value& self, auto&) { return End(self, false); }}},
      {"items",
       {{},
        [](const Value& self, auto&) {
          return Value(self.is_undefined() ? List() : Entries(self), Kind::kGenerator);
        }}},
      {"dictsort", {{{"case_sensitive", false}}, SortByKey}},
      {"join",
       {{{"d", ""}},
        [](const Value& self, const List& a) {
          return JoinItems(self.Items(), a[0].Str(), true);
        }}},
      {"tojson",
       {{{"ensure_ascii", false},
         {"indent", nullptr},
         {"separators", nullptr},
         {"sort_keys", false}},
        Dump}}};
  return kFilters;
}

Value Range(const Arguments& arguments) {
  constexpr size_t kLongest = 100'000;
  List a = arguments.Bind({{"start", {}}, {"stop", {}}, {"step", int64_t{1}}});
  if (a[1].is_undefined()) a[1] = std::exchange(a[0], int64_t{0});
  List numbers;
  for (Value i = a[0].Integer(); Compare(a[2].Integer() > 0 ? "<" : ">", i, a[1].Integer());
       i = Calculate("+", i, a[2])) {
    if (numbers.size() == kLongest) throw Refusal("the template makes too long a range");
    numbers.push_back(i);
  }
  return {numbers, Kind::kView};
}

Function DictMaker(Kind kind) {
  return [kind](const Arguments& arguments) {
    if (!arguments.positional.empty()) Unsupported("a dict or namespace made from another");
    return Value(arguments.named, kind);
  };
}

}  // namespace

Value Filter(const std::string& name, const Value& value, const Arguments& arguments) {
  if (IsAmong(name, " select reject selectattr rejectattr ")) return Select(name, value, arguments);
  if (name == "map") return Map(value, arguments);
  if (!IsAmong(name, " trim lower upper capitalize replace "))
    return Run(Filters(), "filter", name, value, arguments);
  const Value text =
      Run(TextMethods(), "filter", name == "trim" ? "strip" : name, value.Str(), arguments);
  const bool stays_safe = value.kind() == Kind::kMarkup && name != "replace";
  return {text.Text(), stays_safe ? Kind::kMarkup : Kind::kPlain};
}

bool Test(const std::string& name, const Value& value, const Arguments& arguments) {
  static const std::map<std::string, std::string> kSigns = {
      {"eq", "=="}, {"equalto", "=="}, {"ne", "!="}, {"lt", "<"},         {"lessthan", "<"},
      {"le", "<="}, {"gt", ">"},       {"ge", ">="}, {"greaterthan", ">"}};
  const std::string& sign = kSigns.contains(name) ? kSigns.at(name) : name;
  if (IsAmong(sign, " == != < <= > >= in "))
    return Compare(sign, value, arguments.Bind({{"other", {}}})[0]);
  if (name == "defined" || name == "undefined") return value.is_undefined() != (name == "defined");
  if (name == "true" || name == "false") return value.is_bool() && value == Value(name == "true");
  if (name == "none") return value.is_none();
  if (name == "boolean") return value.is_bool();
  if (name == "integer") return value.is_integer() && !value.is_bool();
  if (name == "float") return value.is_float();
  if (name == "number") return value.is_number();
  if (name == "string") return value.text() != nullptr;
  if (name == "mapping") return value.is_mapping();
  if (name == "odd" || name == "even")
    return Calculate("%", value, int64_t{2}) == Value(name == "odd");
  const bool is_sequence =
      value.is_undefined() || value.text() || value.is_array() || value.is_mapping();
  if (name == "iterable") return is_sequence || value.list() != nullptr;
  if (name != "sequence" || value.kind() == Kind::kView)
    Unsupported(std::format("the test '{}'", name));
  return is_sequence;
}

std::optional<Value> Method(const Value& value, const std::string& name) {
  constexpr std::string_view kOfText =
      " capitalize casefold center count encode endswith expandtabs find format format_map index "
      "isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable "
      "isspace istitle isupper join ljust lower lstrip maketrans partition removeprefix "
      "removesuffix replace rfind rindex rjust rpartition rsplit rstrip split splitlines "
      "startswith strip swapcase title translate upper zfill ";
  static const Builtins kNone;
  // The sandbox hides those that would change a dict.
  if (value.is_mapping() && IsAmong(name, " clear pop popitem setdefault update ")) return Value();
  const std::string_view names = value.text()         ? kOfText
                                 : value.is_mapping() ? " copy fromkeys get items keys values "
                                 : value.is_array()   ? " copy count index "
                                                      : "";
  if (!IsAmong(name, names)) return std::nullopt;
  if (value.kind() == Kind::kMarkup) Unsupported("a method of text that is marked safe");
  const Builtins* table = value.text() ? &TextMethods() : value.dict() ? &DictMethods() : &kNone;
  return Value(Function(
      [=](const Arguments& arguments) { return Run(*table, "method", name, value, arguments); }));
}

Dict Globals() {
  Dict globals = {{"range", Function(Range)},
                  {"dict", DictMaker(Kind::kPlain)},
                  {"namespace", DictMaker(Kind::kNamespace)}};
  for (const char* name : {"cycler", "joiner", "lipsum"}) {
    globals.emplace_back(name, Function([name](const Arguments&) -> Value {
                           Unsupported(std::format("the function '{}'", name));
                         }));
  }
  return globals;
}

}  // namespace quarry::jinja
