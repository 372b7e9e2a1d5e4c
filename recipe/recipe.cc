#include "recipe/recipe.h"

#include "base/error.h"
#include "base/text.h"
#include "recipe/yaml.h"

namespace quarry {
namespace {

// PIQA keeps its answers beside its questions. Once named, the file is uploaded with them.
void FindLabels(proto::Recipe& recipe) {
  if (!recipe.has_eval()) return;
  for (proto::Task& task : *recipe.mutable_eval()->mutable_tasks()) {
    const fs::path questions = task.data();
    const fs::path labels = questions.parent_path() / (questions.stem().string() + "-labels.lst");
    std::error_code unseen;
    if (!task.has_labels() && labels.is_absolute() && fs::exists(labels, unseen))
      task.set_labels(labels);
  }
}

proto::Recipe Read(const YAML::Node& root, const fs::path& path,
                   std::span<const std::string> settings) {
  Reader reader(path);
  proto::Recipe recipe;
  reader.ReadMessage(reader.Set(root, settings), "", recipe);
  if (recipe.model().empty()) {
    throw InputError("{} needs the key 'model': a Hub id or a folder", path.string());
  }
  FindLabels(recipe);
  return recipe;
}

}  // namespace

proto::Recipe LoadRecipe(const fs::path& path, std::span<const std::string> settings) {
  return Read(LoadYaml(path, "recipe"), path, settings);
}

proto::Recipe ChangeRecipe(const proto::Recipe& recipe, std::span<const std::string> settings) {
  return Read(ToYaml(recipe), "the run's recipe", settings);
}

proto::Recipe EvalRecipe(const std::string& source, std::span<const std::string> folders,
                         std::span<const std::string> settings) {
  YAML::Node root;
  root["model"] = source;
  for (const std::string& folder : folders) root["compare"].push_back(folder);
  std::vector<std::string> whole(settings.begin(), settings.end());
  for (std::string& setting : whole) {
    if (proto::Data::descriptor()->FindFieldByName(
            setting.substr(0, setting.find_first_of(".="))) != nullptr)
      setting.insert(0, "eval.");
  }
  return Read(root, "the command", whole);
}

std::string RecipeText(const proto::Recipe& recipe) { return YAML::Dump(ToYaml(recipe)) + '\n'; }

std::vector<std::string*> LocalPaths(proto::Recipe& recipe) {
  std::vector<std::string*> paths;
  if (recipe.model().starts_with('/')) paths.push_back(recipe.mutable_model());
  for (std::string& folder : *recipe.mutable_compare()) {
    if (folder.starts_with('/')) paths.push_back(&folder);
  }
  const auto add = [&](std::string* data) {
    if (*data != "self" && !data->starts_with("hf://datasets/")) paths.push_back(data);
  };
  const auto add_section = [&](proto::Data& section) {
    if (section.has_data()) add(section.mutable_data());
    for (proto::DataSource& source : *section.mutable_sources()) add(source.mutable_data());
    for (proto::Task& task : *section.mutable_tasks()) {
      add(task.mutable_data());
      if (task.has_labels()) paths.push_back(task.mutable_labels());
    }
  };
  if (recipe.has_calibration()) add_section(*recipe.mutable_calibration());
  if (recipe.has_eval()) add_section(*recipe.mutable_eval());
  return paths;
}

proto::Watch LoadWatch(const fs::path& path, std::span<const std::string> settings) {
  Reader reader(path);
  const YAML::Node root = reader.Set(LoadYaml(path, "watch"), settings);
  proto::Watch watch;
  reader.ReadMessage(root, "", watch);
  if (watch.name().empty()) watch.set_name(path.stem());
  if (const YAML::Node families = root["families"]; families && !families.IsNull()) {
    if (!families.IsMap())
      reader.Fail(families, "families", "'families' takes keys, such as 'qwen3_moe: ...'");
    for (const auto& section : families) {
      const std::string key = "families." + section.first.Scalar();
      const auto [own, is_new] =
          watch.mutable_families()->try_emplace(Lower(section.first.Scalar()), watch.recipe());
      if (!is_new)
        reader.Fail(section.first, key, std::format("'{}' is given twice; keep one", key));
      reader.ReadMessage(section.second, key, own->second);
      FindLabels(own->second);
    }
  }
  FindLabels(*watch.mutable_recipe());
  return watch;
}

proto::Credentials LoadCredentials(const fs::path& path) {
  proto::Credentials credentials;
  Reader(path).ReadMessage(LoadYaml(path, "credentials"), "", credentials);
  return credentials;
}

}  // namespace quarry
