#include "coordinator/watch/rules.h"

#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>
#include <sstream>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "coordinator/plan/budget.h"
#include "coordinator/plan/layer_rules.h"
#include "coordinator/watch/schedule.h"
#include "hub/cache.h"
#include "hub/source.h"
#include "model/config/families.h"
#include "quant/method_description.h"
#include "recipe/recipe.h"
#include "stages/formats/format.h"

namespace quarry {
namespace {

constexpr uint32_t kDefaultCap = 5;

bool IsName(const std::string& text) {
  static const std::regex kName(R"(\w[\w.-]*)");
  return text.size() <= 96 && std::regex_match(text, kName);
}

void CheckSettings(const proto::Quantize& settings) {
  if (settings.has_method()) FindMethod(settings.method());
  if (settings.has_scheme()) FindScheme(settings.scheme());
  if (settings.target().ByteSizeLong() > 0) CheckBudget(settings.target());
}

void CheckTemplate(proto::Recipe recipe) {
  if (!recipe.model().empty())
    throw InputError("a watch's recipe has no 'model'; the watch fills it in");
  CheckSettings(recipe.quantize());
  for (const proto::Output& output : recipe.outputs()) {
    CheckKeys(FindFormat(output.format()), output);
    CheckSettings(output.quantize());
  }
  for (const std::string* path : LocalPaths(recipe)) {
    if (!fs::exists(*path))
      throw InputError("{} is not on the coordinator's machine, where a watch's files must be",
                       *path);
  }
  if (recipe.has_publish() && !Lower(recipe.publish().repo()).contains("{model}"))
    throw InputError(
        "a watch's publish.repo needs {{model}}, or each model would replace the last");
}

bool HasName(const proto::WatchSource& source, const ListedModel& model) {
  const fs::path id = model.revision.id();
  const auto matches = [&](const std::string& glob) {
    const std::string text = !glob.contains('/') ? id.filename() : id;
    return fnmatch(glob.c_str(), text.c_str(), FNM_CASEFOLD) == 0;
  };
  return Lower(source.author()) == Lower(id.parent_path().string()) &&
         (source.names().empty() || std::ranges::any_of(source.names(), matches)) &&
         std::ranges::none_of(source.exclude(), matches);
}

// Empty if it has none.
std::string Tagged(const ListedModel& model, std::string_view prefix) {
  for (const std::string& tag : model.tags) {
    if (tag.starts_with(prefix)) return tag.substr(prefix.size());
  }
  return "";
}

bool IsWeights(const std::string& name) {
  return name.ends_with(".safetensors") && !name.contains('/');
}

// Empty if it has none.
std::string Objection(const proto::WatchSource& source, const ListedModel& model) {
  const std::string licence = Tagged(model, "license:");
  if (!source.licenses().empty() &&
      std::ranges::count(source.licenses(), Lower(licence), Lower) == 0)
    return licence.empty() ? "it states no licence" : "its licence is " + licence;
  if (!source.has_min_weights() && !source.has_max_weights()) return "";
  uint64_t weights = model.weights;
  if (weights == 0) {
    // Sources are in 16 bits.
    for (const auto& [name, file] : CachedListing(model.revision))
      weights += IsWeights(name) ? file.size / 2 : 0;
  }
  const bool is_large = source.has_max_weights() && weights > source.max_weights();
  if (weights == 0 || (!is_large && weights >= source.min_weights())) return "";
  return std::format("it has {:.3g}B weights, {}", static_cast<double>(weights) / 1e9,
                     is_large ? "more than max_weights" : "fewer than min_weights");
}

}  // namespace

std::vector<proto::Recipe*> Templates(proto::Watch& watch) {
  std::vector<proto::Recipe*> recipes = {watch.mutable_recipe()};
  for (auto& [family, recipe] : *watch.mutable_families()) recipes.push_back(&recipe);
  return recipes;
}

proto::Watch ResolveWatch(proto::Watch watch) {
  if (!IsName(watch.name()))
    throw InputError("a watch cannot be named '{}'; give it a 'name' of letters, digits and - _ .",
                     watch.name());
  if (watch.schedule().empty()) watch.set_schedule("0 2 * * *");
  if (watch.time_zone().empty()) watch.set_time_zone("UTC");
  const Schedule checked(watch.schedule(), watch.time_zone());
  if (!watch.has_nightly_cap()) watch.set_nightly_cap(kDefaultCap);
  if (watch.sources().empty())
    throw InputError("a watch needs 'sources', such as [{{author: Qwen}}]");
  for (const proto::WatchSource& source : watch.sources()) {
    if (!IsName(source.author()))
      throw InputError(
          "'{}' is not an author; give only what stands before the slash, and the rest under "
          "'names'",
          source.author());
    if (source.has_max_weights() && source.min_weights() > source.max_weights())
      throw InputError("min_weights is above max_weights for {}, so no model could match",
                       source.author());
  }
  watch.set_backfill(Lower(watch.backfill()));
  if (!watch.backfill().empty() && watch.backfill() != "all") {
    std::chrono::year_month_day date{};
    std::istringstream text(watch.backfill());
    if (!(text >> std::chrono::parse("%F", date)) || text.peek() != EOF)
      throw InputError("backfill must be 'all' or a date such as 2026-12-31, not '{}'",
                       watch.backfill());
    watch.set_backfill(std::format("{}", date));
  }
  if (const std::string& url = watch.webhook();
      !url.empty() && !url.starts_with("https://") && !url.starts_with("http://")) {
    throw InputError("the webhook must be a URL that begins with https:// or http://");
  }
  std::set<std::string_view> families;
  for (const auto& [name, recipe] : watch.families()) {
    if (!families.insert(FindFamily(name).type).second)
      throw InputError("'families' has {} under two of its names; keep one", FindFamily(name).type);
  }
  for (const proto::Recipe* recipe : Templates(watch)) CheckTemplate(*recipe);
  return watch;
}

std::vector<std::string> Authors(const proto::Watch& watch) {
  std::set<std::string> authors;
  for (const proto::WatchSource& source : watch.sources()) authors.insert(source.author());
  return {authors.begin(), authors.end()};
}

bool Names(const proto::Watch& watch, const ListedModel& model) {
  return std::ranges::any_of(watch.sources(), [&](const auto& own) { return HasName(own, model); });
}

bool Backfills(const proto::Watch& watch, const ListedModel& model) {
  return watch.backfill() == "all" ||
         (!watch.backfill().empty() && model.created >= watch.backfill());
}

void CheckListed(const proto::Watch& watch, const ListedModel& model) {
  if (const std::string base = Tagged(model, "base_model:quantized:"); !base.empty())
    throw InputError("it is already quantized, from {}", base);
  std::string objection;
  for (const proto::WatchSource& source : watch.sources()) {
    if (!HasName(source, model)) continue;
    objection = Objection(source, model);
    if (objection.empty()) break;
  }
  if (!objection.empty()) throw InputError("{}", objection);
  if (model.gated && !MayDownload(model.revision))
    throw InputError("it is gated, and the coordinator's HF_TOKEN has no access");
}

std::string HashWeights(const proto::HubRevision& revision) {
  Hasher hasher;
  for (const auto& [name, file] : CachedListing(revision)) {
    if (IsWeights(name)) hasher.Update(file.digest());
  }
  return hasher.Finish();
}

proto::Recipe RecipeFor(const proto::Watch& watch, const ListedModel& model) {
  constexpr uint64_t kLongestConfig = 16 << 20;
  const std::string pinned = model.revision.id() + "@" + model.revision.commit();
  const std::unique_ptr<Source> source = OpenModel(pinned, DigestMemo(std::nullopt));
  const std::vector<std::string> names = source->Names();
  if (std::ranges::none_of(names, IsWeights)) {
    const auto is_gguf = [](const std::string& name) { return name.ends_with(".gguf"); };
    throw InputError("{}", std::ranges::any_of(names, is_gguf) ? "it is already quantized, as GGUF"
                                                               : "it has no safetensors");
  }
  if (std::ranges::count(names, "config.json") == 0 || source->Size("config.json") > kLongestConfig)
    throw InputError("it has no config.json that can be read");
  const std::string config = source->Read("config.json", 0, source->Size("config.json"));
  const auto keys = nlohmann::json::parse(config, nullptr, false);
  for (const char* key :
       {"/quantization_config", "/text_config/quantization_config", "/quantization"}) {
    const nlohmann::json::json_pointer pointer(key);
    if (keys.contains(pointer) && !keys[pointer].is_null())
      throw InputError("it is already quantized");
  }
  const Family& family = FindFamily(ParseConfig(config).family);
  proto::Recipe recipe = watch.recipe();
  for (const auto& [name, own] : watch.families()) {
    if (FindFamily(name).type == family.type) recipe = own;
  }
  recipe.set_model(pinned);
  return recipe;
}

}  // namespace quarry
