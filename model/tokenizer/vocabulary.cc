#include "model/tokenizer/vocabulary.h"

#include <array>

#include "base/error.h"

namespace quarry {
namespace {

using nlohmann::json;
using Event = json::parse_event_t;

// Takes tokens and merges as the parser meets them, which is several times faster than a tree.
class Collector {
 public:
  Collector(Vocabulary& vocabulary, int64_t rows) : vocabulary_(vocabulary), rows_(rows) {}

  // Whether the tree is to keep the value.
  bool Take(int depth, Event event, const json& value) {
    if (event == Event::key && depth <= 3) {
      keys_.at(depth - 1) = value.get_ref<const std::string&>();
      if (depth < 3) takes_ = keys_[0] == "model" && (keys_[1] == "vocab" || keys_[1] == "merges");
    }
    if (depth < 3 || !takes_) return true;
    if (event != Event::value) return event == Event::array_start;
    if (keys_[1] == "vocab") {
      if (depth == 3) SetToken(value, keys_[2]);
    } else if (depth == 3) {
      const auto& both = value.get_ref<const std::string&>();
      const size_t space = both.find(' ', 1);
      vocabulary_.merges.emplace_back(both.substr(0, space), both.substr(space + 1));
    } else if (vocabulary_.merges.empty() || !vocabulary_.merges.back().second.empty()) {
      vocabulary_.merges.emplace_back(value, "");
    } else {
      vocabulary_.merges.back().second = value;
    }
    return false;
  }

  void SetToken(uint64_t id, const std::string& text) {
    if (std::cmp_greater_equal(id, rows_)) {
      throw InputError(
          "tokenizer.json gives '{}' the id {}, but the embedding has only {} rows; use the "
          "model's own tokenizer, or resize the embedding",
          text, id, rows_);
    }
    if (id >= vocabulary_.tokens.size()) vocabulary_.tokens.resize(id + 1);
    vocabulary_.tokens[id] = text;
  }

 private:
  Vocabulary& vocabulary_;
  int64_t rows_;
  // The last key at each depth.
  std::array<std::string, 3> keys_;
  bool takes_ = false;
};

void AddSteps(const json& step, std::vector<json>& steps) {
  if (!step.is_object()) return;
  if (step.value("type", json()) != "Sequence") return steps.push_back(step);
  for (const json& list : step) {
    for (const json& inner : list) AddSteps(inner, steps);
  }
}

}  // namespace

std::vector<json> Vocabulary::Steps(const char* section) const {
  std::vector<json> steps;
  AddSteps(rules.value(section, json()), steps);
  return steps;
}

Vocabulary ReadVocabulary(const SideFiles& files, int64_t rows) {
  if (!files.contains("tokenizer.json")) {
    throw InputError(
        "the model has no tokenizer.json, which this format needs; transformers' "
        "AutoTokenizer.from_pretrained and save_pretrained write one");
  }
  try {
    Vocabulary vocabulary;
    Collector collector(vocabulary, rows);
    vocabulary.rules =
        ReadJson(files, "tokenizer.json", std::bind_front(&Collector::Take, &collector));
    const std::string type = vocabulary.rules.at("model").value("type", "BPE");
    if (type != "BPE") throw InputError("tokenizer.json has a {} model; only BPE is read", type);
    json& added = vocabulary.rules["added_tokens"];
    // The small Gemma 3 has no row for its image token.
    if (added.is_array()) {
      std::erase_if(added.get_ref<json::array_t&>(),
                    [&](const json& token) { return token.at("id") >= rows; });
    }
    vocabulary.special = ReadSpecialTokens(files, added);
    for (const json& token : added) collector.SetToken(token["id"], token["content"]);
    ReadPrefix(vocabulary.rules["post_processor"], vocabulary.prefix);
    return vocabulary;
  } catch (const json::exception& error) {
    throw InputError("tokenizer.json is damaged ({}); download or copy it again", error.what());
  }
}

const ChatSetup& ChatSetupOf(const Checkpoint& checkpoint) {
  if (checkpoint.chat_setup) return *checkpoint.chat_setup;
  const auto setup = std::make_shared<ChatSetup>();
  for (const char* name : {"config.json", "generation_config.json", "tokenizer.json",
                           "tokenizer_config.json", "chat_template.jinja", "chat_template.json"}) {
    if (checkpoint.folder.Has(name)) setup->files[name] = checkpoint.folder.read_file(name);
  }
  setup->vocabulary = ReadVocabulary(setup->files, checkpoint.config.architecture.vocabulary);
  checkpoint.chat_setup = setup;
  return *setup;
}

void ReadPrefix(const json& processor, std::vector<int32_t>& ids) {
  if (processor.is_null()) return;
  for (const json& step : processor.value("processors", json::array())) ReadPrefix(step, ids);
  for (const json& item : processor.value("single", json::array())) {
    if (!item.contains("SpecialToken")) break;
    const std::string name = item["SpecialToken"].at("id");
    for (const json& id : processor.at("special_tokens").at(name).at("ids")) ids.push_back(id);
  }
}

}  // namespace quarry
