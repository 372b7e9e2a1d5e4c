#include "hub/dataset_layout.h"

#include <fnmatch.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "hub/front_matter.h"

namespace quarry {
namespace {

using Names = std::vector<std::string>;
// Globs, by split.
using Splits = std::map<std::string, Names>;

constexpr std::string_view kShard = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*";

Names Steps(const std::string& path) {
  Names steps;
  for (const fs::path& step : fs::path(path)) {
    if (!step.empty() && step != "." && step != "/") steps.push_back(step);
  }
  return steps;
}

// A wildcard passes over hidden names, and over folders such as __MACOSX.
bool StepMatches(const std::string& glob, const std::string& step, bool is_folder) {
  if (is_folder && step.starts_with("__") && !glob.starts_with("__")) return false;
  return fnmatch(glob.c_str(), step.c_str(), FNM_PERIOD) == 0;
}

// `**` stands for any number of folders, or at the end for anything.
bool Matches(const Names& glob, const Names& steps) {
  // Whether the glob so far can stand for so many steps.
  std::vector<char> reached(steps.size() + 1);
  reached[0] = 1;
  for (const std::string& part : glob) {
    const bool repeats = part == "**";
    std::vector<char> next(reached.size());
    for (size_t i = 0; i < steps.size(); ++i) {
      if (repeats && reached[i]) next[i] = 1;
      if ((reached[i] || (repeats && next[i])) && StepMatches(part, steps[i], i + 1 < steps.size()))
        next[i + 1] = 1;
    }
    reached = std::move(next);
  }
  return reached.back() != 0;
}

// The files of a repository, as seen from one of its folders.
class Folder {
 public:
  Folder(const Names& names, const std::string& path) {
    const Names base = Steps(path);
    for (const std::string& name : names) {
      Names steps = Steps(name);
      if (steps.size() <= base.size() || !std::equal(base.begin(), base.end(), steps.begin()))
        continue;
      steps.erase(steps.begin(), steps.begin() + std::ssize(base));
      files_.emplace_back(name, std::move(steps));
    }
  }

  bool empty() const { return files_.empty(); }

  Names Find(const Names& globs) const {
    static const std::set<std::string> kNotData = {"README.md",         "config.json",
                                                   "dataset_info.json", "dataset_infos.json",
                                                   "dataset_dict.json", "dummy_data.zip"};
    Names found;
    std::set<std::string> seen;
    for (const std::string& text : globs) {
      const Names glob = Steps(text);
      for (const auto& [name, steps] : files_) {
        if (!Matches(glob, steps)) continue;
        if (kNotData.contains(steps.back()) && glob.back() != steps.back()) continue;
        if (seen.insert(name).second) found.push_back(name);
      }
    }
    return found;
  }

 private:
  std::vector<std::pair<std::string, Names>> files_;
};

// Where a word such as "dev" stands apart in the name of a folder, or of a file.
Splits SplitsByWords(const Folder& folder, bool in_folders) {
  static const Splits kWords = {{"train", {"train", "training"}},
                                {"validation", {"validation", "valid", "dev", "val"}},
                                {"test", {"test", "testing", "eval", "evaluation"}}};
  const std::string before = "**/*[-._ 0-9]";
  const std::string after = "[-._ 0-9]*";
  Splits splits;
  for (const auto& [split, words] : kWords) {
    Names globs;
    for (const std::string& word : words) {
      for (const std::string& start : {"**/" + word, before + word}) {
        if (in_folders) globs.push_back(start + "/**");
        globs.push_back(start + after + (in_folders ? "/**" : ""));
      }
    }
    if (!folder.Find(globs).empty()) splits[split] = globs;
  }
  return splits;
}

Splits SplitsByNames(const Folder& folder) {
  Splits splits;
  for (const std::string& name : folder.Find({std::format("data/*{}", kShard)})) {
    const std::string file = fs::path(name).filename();
    const std::string split = file.substr(0, file.find('-'));
    splits[split] = {std::format("data/{}{}", split, kShard)};
  }
  for (const bool in_folders : {true, false}) {
    if (splits.empty()) splits = SplitsByWords(folder, in_folders);
  }
  return splits.empty() ? Splits{{"train", {"**"}}} : splits;
}

struct Config {
  bool is_default = false;
  std::string folder;
  // Empty if the names of the files are to tell.
  Splits splits;
};

Config ReadConfig(const YAML::Node& entry) {
  Config config{entry["default"].as<bool>(false)};
  if (const YAML::Node folder = entry["data_dir"]; folder && folder.IsScalar())
    config.folder = folder.Scalar();
  const auto add = [&](const std::string& split, const YAML::Node& globs) {
    for (const std::string& glob : globs.IsScalar() ? Names{globs.Scalar()} : globs.as<Names>())
      config.splits[split].push_back(glob);
  };
  const YAML::Node files = entry["data_files"];
  if (!files) return config;
  if (files.IsScalar()) add("train", files);
  for (const YAML::Node& item : files) {
    item.IsMap() ? add(item["split"].as<std::string>(), item["path"]) : add("train", item);
  }
  return config;
}

std::map<std::string, Config> ReadConfigs(const DatasetLayout& layout) {
  std::map<std::string, Config> configs;
  try {
    const YAML::Node card = YAML::Load(FrontMatter(layout.card));
    if (card.IsMap() && card["configs"]) {
      for (const YAML::Node& entry : card["configs"])
        configs[entry["config_name"].as<std::string>()] = ReadConfig(entry);
    }
  } catch (const YAML::Exception& error) {
    throw InputError(
        "the card of {0} does not say clearly where its data is ({1}); name the files, as in "
        "hf://datasets/{0}/data/*.parquet",
        layout.id, error.what());
  }
  if (configs.empty()) configs["default"];
  return configs;
}

// The entry that `given` names, or else the first of `usual`, or else the only one.
template <typename Entry>
const Entry& Pick(const std::map<std::string, Entry>& entries, std::string_view key,
                  const std::string& given, const Names& usual, const std::string& id) {
  for (const std::string& name : given.empty() ? usual : Names{given}) {
    if (entries.contains(name)) return entries.at(name);
  }
  if (given.empty() && entries.size() == 1) return entries.begin()->second;
  constexpr size_t kMostListed = 30;
  Names names;
  for (const auto& [name, entry] : entries) names.push_back(name);
  std::string list = Join(std::span(names).first(std::min(names.size(), kMostListed)));
  if (names.size() > kMostListed) list += std::format(" and {} more", names.size() - kMostListed);
  if (given.empty()) {
    throw InputError("{0} has several {1}s: {2}; choose one, as in data: {{data: ..., {1}: {3}}}",
                     id, key, list, names.front());
  }
  throw InputError("{} has no {} '{}'; did you mean '{}'? It has {}", id, key, given,
                   Nearest(given, names), list);
}

// Those of the most common format, since a stray file of another is not data.
Names KeepData(Names names, const std::string& what) {
  std::map<DataKind::Format, size_t> counts;
  std::string other;
  for (const std::string& name : names) {
    const DataKind::Format format = KindOfData(name).format;
    if (format != DataKind::kUnknown) ++counts[format];
    for (const char* glob : {"*.[ct]sv", "*.[ct]sv.*", "*.arrow", "*.tar", "*.tar.*", "*.zip"}) {
      if (format != DataKind::kUnknown || fnmatch(glob, name.c_str(), FNM_CASEFOLD) != 0) continue;
      ++counts[format];
      other = name;
    }
  }
  DataKind::Format best = DataKind::kUnknown;
  size_t most = 0;
  for (const auto& [format, count] : counts) {
    if (count >= most) std::tie(best, most) = std::pair(format, count);
  }
  // A lone text beside a table is more likely a note than the data.
  if (best == DataKind::kUnknown ||
      (best == DataKind::kText && counts[DataKind::kUnknown] == most)) {
    throw InputError(
        "{} has no Parquet, JSON or text data{}; choose other data, or the Hub's Parquet copy, as "
        "in hf://datasets/OWNER/NAME@refs/convert/parquet/CONFIG",
        what, other.empty() ? "" : ", only such as " + other);
  }
  std::erase_if(names, [&](const std::string& name) { return KindOfData(name).format != best; });
  return names;
}

}  // namespace

DataKind KindOfData(const std::string& name) {
  static const std::map<std::string, DataKind::Compression> kCompressions = {
      {".gz", DataKind::kGzip}, {".zst", DataKind::kZstd}, {".zstd", DataKind::kZstd}};
  static const std::map<std::string, DataKind::Format> kFormats = {
      {".txt", DataKind::kText},
      {".json", DataKind::kJson},
      {".jsonl", DataKind::kJson},
      {".ndjson", DataKind::kJson},
      {".parquet", DataKind::kParquet}};
  DataKind kind;
  fs::path path = Lower(name);
  if (const auto found = kCompressions.find(path.extension()); found != kCompressions.end()) {
    kind.compression = found->second;
    path.replace_extension();
  }
  if (const auto found = kFormats.find(path.extension()); found != kFormats.end())
    kind.format = found->second;
  return kind;
}

std::vector<std::string> FindDataFiles(const DatasetLayout& layout, const DataQuery& query) {
  const std::string what = query.path.empty() ? layout.id : layout.id + "/" + query.path;
  Config config{.folder = query.path};
  if (query.path.empty()) {
    const std::map<std::string, Config> configs = ReadConfigs(layout);
    Names usual = {"default"};
    for (const auto& [name, own] : configs) {
      if (own.is_default) usual.push_back(name);
    }
    config = Pick(configs, "config", query.config, usual, what);
  } else if (!query.config.empty()) {
    throw InputError("{} has both a path and a 'config'; remove one", what);
  }

  const Folder folder(layout.names, config.folder);
  if (folder.empty() && !query.path.empty()) {
    if (!query.split.empty())
      throw InputError("{} is no folder, and so has no splits; remove 'split' or the path", what);
    if (std::ranges::binary_search(layout.names, query.path)) return {query.path};
    const Names found = Folder(layout.names, "").Find({query.path});
    if (found.empty())
      throw InputError("{} has no file or folder that matches '{}'", layout.id, query.path);
    return KeepData(found, what);
  }
  if (config.splits.empty()) config.splits = SplitsByNames(folder);
  return KeepData(folder.Find(Pick(config.splits, "split", query.split, query.usual_splits, what)),
                  what);
}

}  // namespace quarry
