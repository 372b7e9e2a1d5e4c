#include "recipe/keys.h"

#include "proto/recipe.pb.h"

namespace quarry {

using google::protobuf::FieldDescriptor;

std::vector<std::string> Keys(const google::protobuf::Descriptor& message,
                              const std::string& path) {
  std::vector<std::string> keys;
  keys.reserve(message.field_count());
  for (int i = 0; i < message.field_count(); ++i) keys.emplace_back(message.field(i)->name());
  std::erase(keys, "skip_eval");
  if (&message == proto::Data::descriptor()) std::erase(keys, "sources");
  if (path.ends_with("calibration")) {
    std::erase(keys, "tasks");
    std::erase(keys, "gate");
  }
  return keys;
}

std::pair<int64_t, int64_t> WholeRange(const FieldDescriptor& field) {
  constexpr int64_t kMaxCount = 1'000'000;
  // As for the sizes in a model's config.
  constexpr int64_t kMaxSize = 1 << 24;
  if (field.type() == FieldDescriptor::TYPE_INT32) return {-kMaxCount, kMaxCount};
  if (field.is_repeated()) return {0, kMaxSize};
  const std::string_view name = field.name();
  return {name == "iterations" || name == "accuracy_level" ? 0 : 1,
          name == "context_window_size" ? kMaxSize : kMaxCount};
}

bool TakesAll(const FieldDescriptor& field) { return field.name() == "chain"; }

bool IsShare(const FieldDescriptor& field) {
  const std::string_view name = field.name();
  return name.starts_with("min_") || name == "max_accuracy_drop" || name == "max_flips";
}

}  // namespace quarry
