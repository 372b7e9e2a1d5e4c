#include "tests/fuzz/parsers.h"

#include <google/protobuf/util/message_differencer.h>

#include "base/error.h"
#include "base/text.h"
#include "coordinator/watch/schedule.h"
#include "hub/dataset_layout.h"
#include "model/chat_template.h"
#include "model/config/config.h"
#include "model/safetensors.h"
#include "model/tokenizer/tokenizer.h"
#include "recipe/recipe.h"
#include "stages/calibrate/documents.h"
#include "stages/questions/layouts.h"

namespace quarry {
namespace {

fs::path Saved(const std::string& name, const std::string& bytes) {
  static const TempFolder kFolder;
  WriteFile(kFolder.path() / name, bytes);
  return kFolder.path() / name;
}

void Recipe(const std::string& bytes) {
  const proto::Recipe recipe = LoadRecipe(Saved("recipe.yaml", bytes), {});
  std::string again;
  try {
    const proto::Recipe reread = LoadRecipe(Saved("again.yaml", RecipeText(recipe)), {});
    if (google::protobuf::util::MessageDifferencer::Equals(recipe, reread)) return;
    again = RecipeText(reread);
  } catch (const InputError& error) {
    again = error.what();
  }
  throw std::logic_error(std::format("this is read back as\n{}\n{}", RecipeText(recipe), again));
}

void Setting(const std::string& bytes) {
  proto::Recipe recipe;
  recipe.set_model("a/b");
  recipe.add_outputs()->set_format("gptq");
  ChangeRecipe(recipe, {&bytes, 1});
}

void Watch(const std::string& bytes) { LoadWatch(Saved("watch.yaml", bytes), {}); }

void Cron(const std::string& bytes) {
  constexpr int64_t kNow = 1'800'000'000;
  if (Schedule(bytes, "Europe/Berlin").Next(kNow) <= kNow) throw std::logic_error("not later");
}

void Config(const std::string& bytes) {
  const Architecture architecture = ParseConfig(bytes).architecture;
  // As a job gets it.
  ArchitectureFromJson(ToJson(architecture));
}

void Header(const std::string& bytes) {
  constexpr uint64_t kDataBytes = 20;
  const uint64_t length = bytes.size();
  const std::string file = std::string(reinterpret_cast<const char*>(&length), sizeof(length)) +
                           bytes + std::string(kDataBytes, '\0');
  const auto read = [&](uint64_t offset, uint64_t count) { return file.substr(offset, count); };
  for (const auto& [name, tensor] : ReadSafetensorsIndex("file", file.size(), read)) {
    if (tensor.offset > file.size() || tensor.type.bytes() > file.size() - tensor.offset)
      throw std::logic_error(name + " lies outside its file");
  }
}

void Tokens(const std::string& bytes) {
  Tokenizer(bytes).Encode("<s>ab ba  \u00e9a\u0301 12\n\n\U0001F642 it's</s> ");
}

void Specials(const std::string& bytes) {
  ReadSpecialTokens({{"config.json", bytes},
                     {"generation_config.json", bytes},
                     {"tokenizer_config.json", bytes},
                     {"tokenizer.json", bytes}});
}

void Template(const std::string& bytes) {
  static const Row kChat = Row::parse(R"([{"role": "system", "content": " \u00e9, b "},
      {"role": "user", "content": [{"type": "text", "text": "c"}], "n": [-1, 2.5, null, true]}])");
  try {
    ChatTemplate({{"chat_template.jinja", bytes}}).Render(kChat, nullptr);
  } catch (const jinja::Refusal& refusal) {
    throw InputError("{}", refusal.what());
  }
}

void Card(const std::string& bytes) {
  FindDataFiles({"a/b", {"README.md", "data/test.jsonl", "en/train-0.parquet"}, bytes},
                {.usual_splits = {"train"}});
}

struct LocalFile final : DataPieces {
  LocalFile(const std::string& name, const std::string& bytes) {
    file.set_name(name);
    file.set_path(Saved(name, bytes));
    file.set_size(bytes.size());
  }

  std::string SourcePiece(const std::string& /*digest*/, uint64_t /*offset*/) const override {
    throw std::logic_error("a local file has no pieces");
  }

  proto::SourceFile file;
};

void Documents(const std::string& bytes) {
  const auto more = [](const auto&...) { return true; };
  const auto text = [](std::string_view own, bool /*whole*/) {
    if (ValidUtf8Length(own) < own.size()) throw std::logic_error("this text is not UTF-8");
    return true;
  };
  for (const char* name : {"data.txt", "data.jsonl"}) {
    const LocalFile local(name, bytes);
    ReadDocuments(local, {local.file}, {text, more, more});
  }
}

void Questions(const std::string& bytes) {
  const LocalFile local("task.jsonl", bytes);
  ReadRows(local, local.file, [](const Row& row, const std::string& place) {
    const Question question = ReadQuestion(row, place, std::nullopt);
    StripEnd(question.choices.at(question.right));
    return true;
  });
}

constexpr const char* kRecipe = R"(model: a/b
quantize:
  scheme: w4a16
  group_size: "64"
  symmetric: no
  skip: ["*.mlp.gate"]
  overrides: [{layers: "*.down_proj", scheme: W8A16}]
calibration: {data: [{data: self}, a.txt], samples: 8}
eval: {data: ~/b.txt, tasks: [c.jsonl], gate: {max_kl: 0.5}}
outputs:
  - &first gptq
  - {format: gguf, name: x, quantize: {target: {size: 1.5GB}}}
)";

constexpr const char* kTemplate = R"({%- set ns = namespace(n=0, s='') %}
{%- macro show(x, end='!') %}{{ x | tojson(indent=1) ~ end }}{% endmacro %}
{%- for m in messages[::-1] if m.role != 'tool' %}{% set ns.n = ns.n + loop.index0 * 2 // 1 % 7 %}
{%- if m.content is string and not loop.first %}{{ m['content'].split(',')[-1].strip() | upper }}
{%- elif 'n' in m %}{{ show(m.n) }}{{ m.content | map(attribute='text') | join(', ') }}
{%- else %}{% break %}{% endif %}{% endfor %}{# note #}
{% set t %}{{ range(3) | list | length }}{% endset %}{{ t if tools is none else (1.5, {'a': -2}) }}
{{ messages | selectattr('role', 'equalto', 'user') | list | first | items | list }}
{{ 'a b'.replace(' ', '\n') | trim | default('x') }}{{ strftime_now('%d %b') }}{{ 'ab' * 2 }})";

constexpr const char* kTokenizer = R"({"added_tokens": [{"id": 9, "content": "<s>", "special": true,
  "single_word": false, "lstrip": false, "rstrip": true, "normalized": false}],
"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Prepend",
  "prepend": "_"}, {"type": "Replace", "pattern": {"String": " "}, "content": "_"}]},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true},
  {"type": "Split", "pattern": {"Regex": "\\p{L}+|\\s*"}, "behavior": "Isolated", "invert": false},
  {"type": "Metaspace", "replacement": "_", "prepend_scheme": "first", "split": true},
  {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true}]},
"post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}},
  {"Sequence": {"id": "A"}}], "special_tokens": {"<s>": {"ids": [9]}}},
"model": {"type": "BPE", "unk_token": "?", "fuse_unk": true, "byte_fallback": true,
  "ignore_merges": false, "vocab": {"a": 0, "b": 1, "ab": 2, "_": 3, "_ab": 4, "?": 5, "<0x0A>": 6},
  "merges": ["a b", ["_", "ab"]]}})";

std::string ConfigWith(std::string_view keys) {
  return std::format(R"({{"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2,
      "head_dim": 4, "num_hidden_layers": 2, "intermediate_size": 8, "vocab_size": 9,
      "rms_norm_eps": 1e-5, "eos_token_id": [2], {}}})",
                     keys);
}

}  // namespace

const std::vector<Parser>& AllParsers() {
  static const std::vector<Parser> kParsers = {
      {"recipe", Recipe, {kRecipe}},
      {"setting", Setting, {"outputs.0.quantize.iterations=3", "eval={data: a.txt, samples: 4}"}},
      {"watch",
       Watch,
       {"sources: [a]\nrecipe: {outputs: gptq}\nfamilies: {qwen3: {outputs: awq}}"}},
      {"cron", Cron, {"*/15 2-4,22 1 jan-mar mon"}},
      {"config",
       Config,
       {ConfigWith(R"("model_type": "llama", "rope_theta": 1e4, "rope_scaling": {"type": "yarn",
            "factor": 4.0, "beta_fast": 32, "original_max_position_embeddings": 64})"),
        ConfigWith(R"("model_type": "phi3", "rope_scaling": {"type": "longrope",
            "long_factor": [1, 2], "short_factor": [1, 1]}, "sliding_window": 5)"),
        ConfigWith(R"("model_type": "gemma3_text", "query_pre_attn_scalar": 4,
            "final_logit_softcapping": 30.0)"),
        ConfigWith(R"("model_type": "qwen3_5_moe_text", "partial_rotary_factor": 0.5,
            "layer_types": ["linear_attention", "full_attention"], "num_experts": 4,
            "num_experts_per_tok": 2, "moe_intermediate_size": 4,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 2]})")}},
      {"safetensors",
       Header,
       {R"({"__metadata__": {}, "a": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]},
            "b": {"dtype": "BF16", "shape": [2], "data_offsets": [16, 20]}})"}},
      {"tokenizer", Tokens, {kTokenizer}},
      {"special-tokens",
       Specials,
       {R"({"added_tokens": [{"id": 3, "content": "<|im_end|>", "special": true}],
            "eos_token": {"content": "<|im_end|>"}, "eos_token_id": [2], "bos_token_id": 1,
            "pad_token": "x", "text_config": {"pad_token_id": 0},
            "chat_template": [{"name": "default", "template": "<|im_end|>"}]})"}},
      {"template", Template, {kTemplate}},
      {"card",
       Card,
       {"---\nconfigs:\n- config_name: en\n  default: true\n  data_files:\n"
        "  - {split: train, path: [\"en/train-*\"]}\n- {config_name: b, data_dir: data}\n---\n"}},
      {"documents",
       Documents,
       {"{\"text\": \"a\"}\r\n\n{\"input_ids\": [1, 2], \"attention_mask\": [1, 0]}",
        R"([{"conversations": [{"from": "human", "value": "a]"}], "tools": "[{}]"},
            {"messages": [{"role": "user", "content": "\u00e9"}]}])"}},
      {"questions",
       Questions,
       {R"({"goal": "a", "sol1": "b", "sol2": "c", "label": 1})",
        R"({"question": "a", "choices": {"text": ["b", "c"], "label": ["A", "B"]}, "answerKey": "B"})",
        R"({"activity_label": "a", "ctx_a": "b [title]", "ctx_b": "\u00e9", "endings": ["c", " "], "label": "0"})"}}};
  return kParsers;
}

const Parser& FindParser(std::string_view name) {
  const auto found = std::ranges::find(AllParsers(), name, &Parser::name);
  if (found == AllParsers().end()) throw std::invalid_argument(std::format("no parser '{}'", name));
  return *found;
}

}  // namespace quarry
