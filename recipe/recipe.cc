#include "recipe/recipe.h"

#include <google/protobuf/text_format.h>
#include <strings.h>
#include <utf8_validity.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <limits>
#include <map>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/text.h"

namespace quarry {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr uint64_t kMaxRecipeBytes = 1 << 20;
// Aliases can make a small file stand for a vast tree.
constexpr int kMaxValues = 100'000;
constexpr uint64_t kMaxCount = 1'000'000;
// As for the sizes in a model's config.
constexpr uint64_t kMaxSize = 1 << 24;

std::optional<uint64_t> WholeNumber(std::string_view text) {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

std::string Child(const std::string& path, const std::string& key) {
  return path.empty() ? key : path + "." + key;
}

YAML::Node ParseYaml(const std::string& text, const std::string& origin) {
  try {
    const std::vector<YAML::Node> documents = YAML::LoadAll(text);
    YAML::Node only;
    for (const YAML::Node& document : documents) {
      if (document.IsNull()) continue;
      if (!only.IsNull()) throw InputError("{} holds more than one YAML document", origin);
      only.reset(document);
    }
    return only;
  } catch (const YAML::Exception& error) {
    const bool alias = error.msg.find("anchor") != std::string::npos ||
                       error.msg.find("alias") != std::string::npos;
    throw InputError(
        "{}, line {}: invalid YAML: {}{}", origin, error.mark.line + 1, error.msg,
        alias ? "; put quotes around a pattern that begins with *"
              : "; indent with plain spaces, not tabs, and put each key on a line of its own");
  }
}

// Fills messages from YAML by their field names, and remembers where each value came from.
class Reader {
 public:
  explicit Reader(const fs::path& file) : file_(file) {}

  YAML::Node Set(const YAML::Node& root, const std::string& setting) {
    const size_t equals = setting.find('=');
    if (equals == 0 || equals == std::string::npos) {
      throw InputError("--set {}: write KEY=VALUE, such as quantize.scheme=W8A16", setting);
    }
    const std::string origin = "--set " + setting;
    const std::string value = setting.substr(equals + 1);
    // To YAML a leading star is an alias; here it can only begin a pattern.
    return With(root, "", setting.substr(0, equals),
                value.starts_with('*') ? YAML::Node(value) : ParseYaml(value, origin), origin);
  }

  void ReadMessage(const YAML::Node& node, const std::string& path, Message& message) {
    if (node.IsNull()) return;
    if (!node.IsMap()) {
      Fail(node, path,
           std::format("{} takes keys, such as '{}: ...'",
                       path.empty() ? "a recipe" : "'" + path + "'", Keys(message)[0]));
    }
    const std::vector<std::string> keys = Keys(message);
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

 private:
  static std::vector<std::string> Keys(const Message& message) {
    std::vector<std::string> keys;
    keys.reserve(message.GetDescriptor()->field_count());
    for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
      keys.emplace_back(message.GetDescriptor()->field(i)->name());
    }
    std::erase(keys, "skip_eval");
    return keys;
  }

  // `node`, which is at `path`, with `value` at the dotted `keys` below it. What lies on the way is
  // copied, because an alias may share it.
  YAML::Node With(const YAML::Node& node, const std::string& path, const std::string& keys,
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
    if (const std::optional<uint64_t> index = WholeNumber(key)) {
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
    if (node.IsScalar() && WholeNumber(path.substr(path.rfind('.') + 1))) {
      copy[std::ranges::count(path, '.') == 1 ? "format" : "layers"] = node.Scalar();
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
  const std::string* Setting(const std::string& path) const {
    for (auto it = settings_.rbegin(); it != settings_.rend(); ++it) {
      if (path == it->first || path.starts_with(it->first + ".")) return &it->second;
    }
    return nullptr;
  }

  [[noreturn]] void Fail(const YAML::Node& node, const std::string& path,
                         std::string_view message) const {
    if (const std::string* setting = Setting(path)) throw InputError("{}: {}", *setting, message);
    if (node.Mark().is_null()) throw InputError("{} with --set: {}", file_.string(), message);
    throw InputError("{}, line {}: {}", file_.string(), node.Mark().line + 1, message);
  }

  // A list's items. One item may be written without the list.
  template <typename Visit>
  static void ForEachItem(const YAML::Node& node, const std::string& path, const Visit& visit) {
    if (!node.IsSequence()) return visit(node, path);
    for (size_t i = 0; i < node.size(); ++i) visit(node[i], Child(path, std::to_string(i)));
  }

  void ReadField(const YAML::Node& node, const std::string& path, const FieldDescriptor& field,
                 Message& message) {
    if (++values_ > kMaxValues) Fail(node, path, std::format("more than {} values", kMaxValues));
    if (node.IsNull()) return;
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    if (field.message_type() == proto::Rules::descriptor()) {
      auto& rules = static_cast<proto::Rules&>(*reflection.MutableMessage(&message, &field));
      ForEachItem(node, path, [&](const YAML::Node& item, const std::string& item_path) {
        ReadRule(item, item_path, field.name() == "skip", *rules.add_rules());
      });
    } else if (field.message_type() == proto::Output::descriptor()) {
      ForEachItem(node, path, [&](const YAML::Node& item, const std::string& item_path) {
        ReadItem(item, item_path, *reflection.AddMessage(&message, &field));
      });
    } else if (path == "eval" && node.IsScalar()) {
      static_cast<proto::Recipe&>(message).set_skip_eval(!Boolean(node, path));
    } else if (field.message_type() != nullptr) {
      ReadMessage(node, path, *reflection.MutableMessage(&message, &field));
    } else if (field.is_repeated()) {
      ForEachItem(node, path, [&](const YAML::Node& item, const std::string& item_path) {
        reflection.AddUInt32(&message, &field, Number(item, item_path, 0, kMaxSize));
      });
    } else if (!node.IsScalar()) {
      Fail(node, path, std::format("'{}' takes one value, not a list or keys", path));
    } else if (field.type() == FieldDescriptor::TYPE_BOOL) {
      reflection.SetBool(&message, &field, Boolean(node, path));
    } else if (field.type() == FieldDescriptor::TYPE_UINT64) {
      reflection.SetUInt64(&message, &field,
                           Number(node, path, 0, std::numeric_limits<uint64_t>::max()));
    } else if (field.type() == FieldDescriptor::TYPE_UINT32) {
      const bool all = field.name() == "chain" && strcasecmp(node.Scalar().c_str(), "all") == 0;
      const uint64_t least =
          field.name() == "iterations" || field.name() == "accuracy_level" ? 0 : 1;
      const uint64_t most = field.name() == "context_window_size" ? kMaxSize : kMaxCount;
      reflection.SetUInt32(&message, &field, all ? 0 : Number(node, path, least, most));
    } else {
      reflection.SetString(&message, &field, Text(node, path, field));
    }
  }

  // A list item must have its first key, and may be written as that key's value alone.
  void ReadItem(const YAML::Node& node, const std::string& path, Message& item) {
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

  void ReadRule(const YAML::Node& node, const std::string& path, bool skip, proto::Rule& rule) {
    ReadItem(node, path, rule);
    const bool changes = rule.has_scheme() || rule.has_group_size() || rule.has_symmetric();
    if (skip && changes) Fail(node, path, "a skipped layer has no scheme; use 'overrides'");
    if (!skip && !changes) Fail(node, path, "an override needs a scheme, group_size or symmetric");
  }

  bool Boolean(const YAML::Node& node, const std::string& path) const {
    bool value = false;
    if (YAML::convert<bool>::decode(node, value)) return value;
    Fail(node, path, std::format("'{}' must be true or false, not '{}'", path, node.Scalar()));
  }

  uint64_t Number(const YAML::Node& node, const std::string& path, uint64_t low,
                  uint64_t high) const {
    const std::optional<uint64_t> value = WholeNumber(Trim(node.Scalar()));
    if (value && *value >= low && *value <= high) return *value;
    Fail(node, path,
         std::format("'{}' must be {}a whole number from {} to {}, not '{}'", path,
                     path.ends_with("chain") ? "'all' or " : "", low, high, node.Scalar()));
  }

  std::string Text(const YAML::Node& node, const std::string& path,
                   const FieldDescriptor& field) const {
    std::string text(Trim(node.Scalar()));
    if (text.empty()) Fail(node, path, std::format("'{}' is empty", path));
    if (!utf8_range::IsStructurallyValid(text)) {
      Fail(node, path, std::format("'{}' is not UTF-8; save the recipe as UTF-8", path));
    }
    const fs::path base = Setting(path) != nullptr ? fs::path() : file_.parent_path();
    const fs::path local = fs::absolute(base / ExpandHome(text));
    if (field.name() == "data" && strcasecmp(text.c_str(), "self") == 0) return "self";
    const bool is_path =
        field.name() == "data"
            ? !text.starts_with("hf://")
            : field.name() == "model" && (text.find_first_of("/.~") == 0 || fs::exists(local));
    return is_path ? fs::weakly_canonical(local.parent_path()) / local.filename() : fs::path(text);
  }

  fs::path file_;
  // Key path -> the --set that gave it.
  std::map<std::string, std::string> settings_;
  int values_ = 0;
};

// As a user would have written it.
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
      if (field->type() == FieldDescriptor::TYPE_STRING)
        return YAML::Node(reflection.GetString(message, field));
      std::string text;
      google::protobuf::TextFormat::PrintFieldValueToString(message, field, index, &text);
      return YAML::Node(field->name() == "chain" && text == "0" ? "all" : text);
    };
    const std::string key(field->name());
    if (!field->is_repeated()) node[key] = value(-1);
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i)
      node[key].push_back(value(i));
  }
  if (node.remove("skip_eval")) node["eval"] = false;
  if (message.GetDescriptor() != proto::Rules::descriptor()) return node;
  return fields.empty() ? YAML::Node(YAML::NodeType::Sequence) : node["rules"];
}

proto::Recipe Read(YAML::Node root, const fs::path& path, std::span<const std::string> settings) {
  Reader reader(path);
  if (root.IsMap()) {
    for (const std::string& setting : settings) root.reset(reader.Set(root, setting));
  }
  proto::Recipe recipe;
  reader.ReadMessage(root, "", recipe);
  if (recipe.model().empty()) {
    throw InputError("{} needs the key 'model': a Hub id or a folder", path.string());
  }
  return recipe;
}

}  // namespace

proto::Recipe LoadRecipe(const fs::path& path, std::span<const std::string> settings) {
  if (!fs::is_regular_file(path)) throw InputError("there is no recipe file {}", path.string());
  if (fs::file_size(path) > kMaxRecipeBytes) {
    throw InputError("{} is larger than a recipe may be (1 MiB)", path.string());
  }
  YAML::Node root = ParseYaml(ReadFile(path), path.string());
  if (root.IsNull()) root = YAML::Node(YAML::NodeType::Map);
  return Read(root, path, settings);
}

proto::Recipe ChangeRecipe(const proto::Recipe& recipe, std::span<const std::string> settings) {
  return Read(ToYaml(recipe), "the run's recipe", settings);
}

std::vector<std::string*> LocalPaths(proto::Recipe& recipe) {
  std::vector<std::string*> paths;
  if (recipe.model().starts_with('/')) paths.push_back(recipe.mutable_model());
  const auto is_path = [](const proto::Data& own) {
    return own.has_data() && own.data() != "self" && !own.data().starts_with("hf://datasets/");
  };
  if (is_path(recipe.calibration())) paths.push_back(recipe.mutable_calibration()->mutable_data());
  if (is_path(recipe.eval())) paths.push_back(recipe.mutable_eval()->mutable_data());
  return paths;
}

}  // namespace quarry
