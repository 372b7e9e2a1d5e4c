#include "recipe/yaml.h"

#include <google/protobuf/text_format.h>
#include <utf8_validity.h>
#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/emitfromevents.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "proto/recipe.pb.h"
#include "recipe/keys.h"

namespace quarry {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr uint64_t kMaxFileBytes = 1 << 20;
// Aliases can make a small file stand for a vast tree.
constexpr int kMaxValues = 100'000;
constexpr const char* kStray = "a stray comma";

template <typename T>
std::optional<T> Parse(std::string_view text) {
  T value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

std::string Child(const std::string& path, const std::string& key) {
  return path.empty() ? key : path + "." + key;
}

// yaml-cpp makes empty documents without end of a comma that stands outside any brackets.
void RefuseStrayComma(const std::string& text) {
  struct Documents final : YAML::EmitFromEvents {
    using EmitFromEvents::EmitFromEvents;
    void OnDocumentStart(const YAML::Mark& mark) override {
      if (std::exchange(last, mark.pos) == mark.pos) throw YAML::ParserException(mark, kStray);
    }
    int last = -1;
  };
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  YAML::Emitter unread;
  for (Documents documents(unread); parser.HandleNextDocument(documents);) {
  }
}

// The parser's own words seldom name the cause.
std::string_view Advice(std::string_view text, std::string_view error) {
  if (text.contains("```")) return "remove the lines of ``` that came with it";
  if (text.contains("\u00a0")) return "it has no-break spaces; replace them with plain ones";
  if (error == kStray) return "remove it, or put the list in [brackets]";
  if (error.contains("anchor") || error.contains("alias"))
    return "put quotes around a pattern that begins with *";
  return "indent with plain spaces, not tabs, and put each key on a line of its own";
}

YAML::Node ParseYaml(std::string text, const std::string& origin) {
  // YAML ends a line at a CR alone too, but yaml-cpp does not.
  if (!text.contains('\n')) std::ranges::replace(text, '\r', '\n');
  try {
    RefuseStrayComma(text);
    const std::vector<YAML::Node> documents = YAML::LoadAll(text);
    YAML::Node only;
    for (const YAML::Node& document : documents) {
      if (document.IsNull()) continue;
      if (!only.IsNull()) throw InputError("{} holds more than one YAML document", origin);
      only.reset(document);
    }
    return only;
  } catch (const YAML::DeepRecursion& error) {
    throw InputError("{}, line {}: nested too deeply", origin, error.mark.line + 1);
  } catch (const YAML::Exception& error) {
    throw InputError("{}, line {}: invalid YAML: {}; {}", origin, error.mark.line + 1, error.msg,
                     Advice(text, error.msg));
  }
}

// The key that a value alone at `path` stands for. Empty if it is just a value.
std::string FirstKey(std::string path) {
  if (path.ends_with("publish")) return "repo";
  const size_t dot = path.rfind('.');
  if (dot == std::string::npos || !Parse<uint64_t>(path.substr(dot + 1))) return "";
  path.erase(dot);
  return path.ends_with("outputs")                           ? "format"
         : path.ends_with("sources")                         ? "author"
         : path.ends_with("data") || path.ends_with("tasks") ? "data"
                                                             : "layers";
}

// A list's items. One item may be written without the list.
template <typename Visit>
void ForEachItem(const YAML::Node& node, const std::string& path, const Visit& visit) {
  if (!node.IsSequence()) return visit(node, path);
  for (size_t i = 0; i < node.size(); ++i) visit(node[i], Child(path, std::to_string(i)));
}

}  // namespace

YAML::Node LoadYaml(const fs::path& path, std::string_view what) {
  if (!fs::is_regular_file(path)) throw InputError("there is no {} file {}", what, path.string());
  if (fs::file_size(path) > kMaxFileBytes) {
    throw InputError("{} is larger than a {} may be (1 MiB)", path.string(), what);
  }
  const YAML::Node root = ParseYaml(ReadFile(path), path.string());
  return root.IsNull() ? YAML::Node(YAML::NodeType::Map) : root;
}

YAML::Node ToYaml(const Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  YAML::Node node(YAML::NodeType::Map);
  for (const FieldDescriptor* field : fields) {
    const auto value = [&](int index) {
      if (field->message_type() != nullptr) {
        return ToYaml(index < 0 ? reflection.GetMessage(message, field)
                                : reflection.GetRepeatedMessage(message, field, index));
      }
      if (field->type() == FieldDescriptor::TYPE_STRING) {
        return YAML::Node(index < 0 ? reflection.GetString(message, field)
                                    : reflection.GetRepeatedString(message, field, index));
      }
      std::string text;
      google::protobuf::TextFormat::PrintFieldValueToString(message, field, index, &text);
      return YAML::Node(TakesAll(*field) && text == "0" ? "all" : text);
    };
    const bool is_mixture = field->message_type() == proto::DataSource::descriptor();
    const std::string key(is_mixture ? "data" : field->name());
    if (!field->is_repeated()) node[key] = value(-1);
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i)
      node[key].push_back(value(i));
  }
  if (node.remove("skip_eval")) node["eval"] = false;
  if (message.GetDescriptor() != proto::Rules::descriptor()) return node;
  return fields.empty() ? YAML::Node(YAML::NodeType::Sequence) : node["rules"];
}

YAML::Node Reader::Set(YAML::Node root, std::span<const std::string> settings) {
  if (!root.IsMap()) return root;
  for (const std::string& setting : settings) {
    const size_t equals = setting.find('=');
    if (equals == 0 || equals == std::string::npos) {
      throw InputError("--set {}: write KEY=VALUE, such as quantize.scheme=W8A16", setting);
    }
    const std::string origin = "--set " + setting;
    const std::string value = setting.substr(equals + 1);
    // To YAML a leading star is an alias; here it can only begin a pattern.
    root.reset(With(root, "", setting.substr(0, equals),
                    value.starts_with('*') ? YAML::Node(value) : ParseYaml(value, origin), origin));
  }
  return root;
}

// `node`, which is at `path`, with `value` at the dotted `keys` below it. What lies on the way is
// copied, because an alias may share it.
YAML::Node Reader::With(const YAML::Node& node, const std::string& path, const std::string& keys,
                        const YAML::Node& value, const std::string& origin) {
  const size_t dot = keys.find('.');
  const std::string key = keys.substr(0, dot);
  const auto changed = [&](const YAML::Node& old) {
    if (dot == std::string::npos || old.IsNull()) settings_[Child(path, key)] = origin;
    return dot == std::string::npos
               ? value
               : With(old, Child(path, key), keys.substr(dot + 1), value, origin);
  };
  YAML::Node copy;
  if (const std::optional<uint64_t> index = Parse<uint64_t>(key)) {
    size_t size = 0;
    ForEachItem(node, path, [&](const YAML::Node& item, const std::string&) {
      if (!node.IsNull()) copy.push_back(size++ == *index ? changed(item) : item);
    });
    if (*index > size)
      throw InputError("{}: '{}' has {} items, numbered from 0", origin, path, size);
    if (*index == size) copy.push_back(changed(YAML::Node()));
    return copy;
  }
  if (node.IsSequence())
    throw InputError("{}: '{}' is a list; name an item by its number, from 0", origin, path);
  if (node.IsScalar() && !FirstKey(path).empty()) {
    copy[FirstKey(path)] = node.Scalar();
  }
  bool found = false;
  for (const auto& entry : node) {
    const bool own = entry.first.Scalar() == key;
    copy.force_insert(entry.first, own ? changed(entry.second) : YAML::Node(entry.second));
    found = found || own;
  }
  if (!found) copy[key] = changed(YAML::Node());
  return copy;
}

// The --set that gave this value, if any did.
const std::string* Reader::Setting(const std::string& path) const {
  for (auto it = settings_.rbegin(); it != settings_.rend(); ++it) {
    if (path == it->first || path.starts_with(it->first + ".")) return &it->second;
  }
  return nullptr;
}

void Reader::Fail(const YAML::Node& node, const std::string& path, std::string_view message) const {
  if (const std::string* setting = Setting(path)) throw InputError("{}: {}", *setting, message);
  if (node.Mark().is_null()) throw InputError("{} with --set: {}", file_.string(), message);
  throw InputError("{}, line {}: {}", file_.string(), node.Mark().line + 1, message);
}

void Reader::ReadMessage(const YAML::Node& node, const std::string& path, Message& message) {
  if (node.IsNull()) return;
  const std::vector<std::string> keys = Keys(*message.GetDescriptor(), path);
  if (!node.IsMap()) {
    const std::string kind = "a " + Lower(message.GetDescriptor()->name());
    Fail(node, path,
         std::format("{} takes keys, such as '{}: ...'", path.empty() ? kind : "'" + path + "'",
                     keys[0]));
  }
  std::set<std::string> seen;
  for (const auto& entry : node) {
    const std::string& key = entry.first.Scalar();
    const std::string child = Child(path, key);
    if (std::ranges::find(keys, key) == keys.end()) {
      Fail(entry.first, child,
           std::format("unknown key '{}'; did you mean '{}'? The keys here are {}", child,
                       Nearest(key, keys), Join(keys)));
    }
    if (!seen.insert(key).second) {
      Fail(entry.first, child, std::format("'{}' is given twice; keep one", child));
    }
    ReadField(entry.second, child, *message.GetDescriptor()->FindFieldByName(key), message);
  }
}

void Reader::ReadField(const YAML::Node& node, const std::string& path, const Field& field,
                       Message& message) {
  if (++values_ > kMaxValues) Fail(node, path, std::format("more than {} values", kMaxValues));
  if (node.IsNull() || field.is_map() || ReadShortForm(node, path, field, message)) return;
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (field.is_repeated()) {
    reflection.ClearField(&message, &field);
    ForEachItem(node, path, [&](const YAML::Node& item, const std::string& item_path) {
      if (++values_ > kMaxValues) Fail(node, path, std::format("more than {} values", kMaxValues));
      if (field.message_type() == nullptr) return ReadValue(item, item_path, field, message);
      ReadItem(item, item_path, *reflection.AddMessage(&message, &field));
    });
  } else if (field.message_type() != nullptr) {
    ReadMessage(node, path, *reflection.MutableMessage(&message, &field));
  } else {
    ReadValue(node, path, field, message);
  }
}

// For the keys that are not written as their fields are. Returns whether it has read the node.
bool Reader::ReadShortForm(const YAML::Node& node, const std::string& path, const Field& field,
                           Message& message) {
  using google::protobuf::DynamicCastMessage;
  if (field.message_type() == proto::Rules::descriptor()) {
    auto& rules =
        static_cast<proto::Rules&>(*message.GetReflection()->MutableMessage(&message, &field));
    rules.Clear();
    ForEachItem(node, path, [&](const YAML::Node& item, const std::string& item_path) {
      proto::Rule& rule = *rules.add_rules();
      ReadItem(item, item_path, rule);
      const bool changes = rule.has_scheme() || rule.has_group_size() || rule.has_symmetric();
      if (changes != (field.name() == "skip")) return;
      Fail(item, item_path,
           changes ? "a skipped layer has no scheme; use 'overrides'"
                   : "an override needs a scheme, group_size or symmetric");
    });
    return true;
  }
  if (auto* data = DynamicCastMessage<proto::Data>(&message);
      data != nullptr && field.name() == "data") {
    data->clear_data();
    data->clear_sources();
    if (node.IsScalar()) return false;
    ReadField(node, path, *proto::Data::descriptor()->FindFieldByName("sources"), message);
    if (data->sources().empty()) Fail(node, path, std::format("'{}' is empty", path));
    return true;
  }
  auto* recipe = DynamicCastMessage<proto::Recipe>(&message);
  if (recipe != nullptr && field.name() == "eval") {
    recipe->set_skip_eval(node.IsScalar() && !Boolean(node, path));
    return node.IsScalar();
  }
  if (recipe == nullptr || field.name() != "publish" || !node.IsScalar()) return false;
  if (bool publishes = true; YAML::convert<bool>::decode(node, publishes)) {
    publishes ? void(recipe->mutable_publish()) : recipe->clear_publish();
  } else {
    ReadItem(node, path, *recipe->mutable_publish());
  }
  return true;
}

void Reader::ReadValue(const YAML::Node& node, const std::string& path, const Field& field,
                       Message& message) const {
  if (!node.IsScalar())
    Fail(node, path, std::format("'{}' takes one value, not a list or keys", path));
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  switch (field.type()) {
    case Field::TYPE_BOOL:
      return reflection.SetBool(&message, &field, Boolean(node, path));
    case Field::TYPE_DOUBLE:
      return reflection.SetDouble(&message, &field, Real(node, path, field));
    case Field::TYPE_INT32:
      return reflection.SetInt32(&message, &field, Number(node, path, field));
    case Field::TYPE_UINT64:
      return reflection.SetUInt64(&message, &field, Amount(node, path, field));
    case Field::TYPE_UINT32:
      return field.is_repeated()
                 ? reflection.AddUInt32(&message, &field, Number(node, path, field))
                 : reflection.SetUInt32(&message, &field, Number(node, path, field));
    default:
      return field.is_repeated() ? reflection.AddString(&message, &field, Text(node, path, field))
                                 : reflection.SetString(&message, &field, Text(node, path, field));
  }
}

// A list item must have its first key, and may be written as that key's value alone.
void Reader::ReadItem(const YAML::Node& node, const std::string& path, Message& item) {
  const FieldDescriptor& first = *item.GetDescriptor()->field(0);
  if (node.IsScalar()) {
    ReadField(node, path, first, item);
  } else {
    ReadMessage(node, path, item);
  }
  if (item.GetReflection()->GetString(item, &first).empty()) {
    Fail(node, path, std::format("'{}' needs the key '{}'", path, std::string(first.name())));
  }
}

bool Reader::Boolean(const YAML::Node& node, const std::string& path) const {
  bool value = false;
  if (YAML::convert<bool>::decode(node, value)) return value;
  Fail(node, path, std::format("'{}' must be true or false, not '{}'", path, node.Scalar()));
}

int64_t Reader::Number(const YAML::Node& node, const std::string& path, const Field& field) const {
  if (TakesAll(field) && Lower(node.Scalar()) == "all") return 0;
  const auto [low, high] = WholeRange(field);
  const std::optional<int64_t> value = Parse<int64_t>(Trim(node.Scalar()));
  if (value && *value >= low && *value <= high) return *value;
  Fail(node, path,
       std::format("'{}' must be {}a whole number from {} to {}, not '{}'", path,
                   TakesAll(field) ? "'all' or " : "", low, high, node.Scalar()));
}

double Reader::Real(const YAML::Node& node, const std::string& path, const Field& field) const {
  const bool is_share = IsShare(field);
  const double value = Parse<double>(Trim(node.Scalar())).value_or(NAN);
  if (is_share ? value >= 0 && value <= 1 : value > 0 && std::isfinite(value)) return value;
  Fail(node, path,
       std::format("'{}' must be a number {}, with a point for decimals, not '{}'", path,
                   is_share ? "from 0 to 1" : "above 0", node.Scalar()));
}

// A seed, a size in bytes, or a number of weights.
uint64_t Reader::Amount(const YAML::Node& node, const std::string& path, const Field& field) const {
  const std::string text = Lower(Trim(node.Scalar()));
  if (field.name() == "seed") {
    if (const std::optional<uint64_t> value = Parse<uint64_t>(text)) return *value;
    Fail(node, path,
         std::format("'{}' must be a whole number from 0 to {}, not '{}'", path, UINT64_MAX,
                     node.Scalar()));
  }
  using Units = std::map<std::string, double, std::less<>>;
  static const Units kCounts = {{"", 1}, {"k", 1e3}, {"m", 1e6}, {"b", 1e9}, {"t", 1e12}};
  static const Units kSizes = {{"", 1},         {"kb", 1e3},     {"mb", 1e6},
                               {"gb", 1e9},     {"tb", 1e12},    {"kib", 0x1p10},
                               {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  const bool is_size = field.name() == "size";
  const Units& units = is_size ? kSizes : kCounts;
  const size_t end = std::min(text.size(), text.find_first_not_of("0123456789."));
  const auto unit = units.find(Trim(std::string_view(text).substr(end)));
  const double value =
      unit == units.end() ? 0 : Parse<double>(text.substr(0, end)).value_or(0) * unit->second;
  // A small number has lost its unit.
  if (value >= 1000 && value <= 1e15) return std::llround(value);
  Fail(node, path,
       std::format("'{}' must be an amount such as {}, not '{}'", path,
                   is_size ? "14GB or 500MiB" : "40B or 500M", node.Scalar()));
}

std::string Reader::Text(const YAML::Node& node, const std::string& path,
                         const Field& field) const {
  std::string text(Trim(node.Scalar()));
  if (text.empty()) Fail(node, path, std::format("'{}' is empty", path));
  if (!utf8_range::IsStructurallyValid(text)) {
    Fail(node, path, std::format("'{}' is not UTF-8; save the file as UTF-8", path));
  }
  const fs::path base = Setting(path) != nullptr ? fs::path() : file_.parent_path();
  const fs::path local = fs::absolute(base / ExpandHome(text));
  if (field.name() == "data" && Lower(text) == "self") return "self";
  const bool is_path = field.name() == "data" || field.name() == "labels"
                           ? !text.starts_with("hf://")
                           : (field.name() == "model" || field.name() == "compare") &&
                                 (text.find_first_of("/.~") == 0 || fs::exists(local));
  return is_path ? fs::weakly_canonical(local.parent_path()) / local.filename() : fs::path(text);
}

}  // namespace quarry
