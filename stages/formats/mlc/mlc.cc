#include "stages/formats/mlc/mlc.h"

#include "stages/formats/mlc/chat_config.h"
#include "stages/formats/mlc/tensor_cache.h"
#include "stages/formats/range.h"
#include "stages/formats/table/runtime.h"

namespace quarry {
namespace mlc {
namespace {

using table::Entry;

constexpr const char* kConfigFile = "mlc-chat-config.json";

// Under the source's names, but for the layers that MLC fuses.
std::vector<Entry> BlockEntries(const std::string& type, const Architecture& a, const Unit& unit) {
  const std::string prefix = BlockPrefix(a, unit.block);
  const bool is_delta = a.mixing[unit.block] == Mixing::kDelta;
  std::vector<Entry> entries;
  const auto add_each = [&](const LayerSet& set, Entry::Kind kind) {
    for (const Layer& layer : set.layers) {
      entries.push_back(table::Weights(layer.name + ".weight", {&layer, 1}, set.inputs, kind));
    }
  };
  for (const LayerSet& set : LayerSets(a, unit)) {
    if (!set.norm_before.empty())
      entries.push_back(table::Norm(set.norm_before, set.norm_before, a.width, a));
    if (set.role == LayerSet::kIntoMixer && is_delta) {
      add_each(set, Entry::kMatrix);
      continue;
    }
    const std::string name = set.adds_to_residual()
                                 ? set.layers[0].name
                                 : prefix + (set.role == LayerSet::kGateUp ? "mlp.gate_up_proj"
                                             : type.starts_with("qwen")    ? "self_attn.c_attn"
                                                                           : "self_attn.qkv_proj");
    entries.push_back(table::Weights(name + ".weight", set.layers, set.inputs));
    if (set.bias) entries.push_back(table::Biases(name + ".bias", set.layers));
  }
  add_each(GateLayers(a, unit), Entry::kGates);

  const TensorShapes shapes = UnitTensors(a, unit);
  for (const char* name : {kQueryNorm, kKeyNorm}) {
    if (shapes.contains(prefix + name))
      entries.push_back(table::Norm(prefix + name, prefix + name, a.head_width, a));
  }
  for (const std::string name : {kDeltaNorm, kDeltaLogRates, kDeltaBiases, kDeltaConvolution}) {
    if (!is_delta) break;
    const std::string own = name == kDeltaConvolution ? "linear_attn.conv1d_weight" : name;
    entries.push_back(table::Whole(prefix + own, prefix + name, shapes.at(prefix + name)));
  }
  for (Entry& entry : entries) entry.name.replace(0, a.prefix.size(), "model.");
  return entries;
}

const Type& TypeOf(const nlohmann::json& config) {
  return FindType(config.at("quantization").get<std::string>());
}

class Mlc final : public table::TableFormat {
 public:
  std::string_view name() const override { return "mlc"; }

  std::string Usage(const proto::Output& /*keys*/, const std::string& folder) const override {
    return std::format("With MLC-LLM:\n\n```sh\nmlc_llm chat ./{}\n```\n", folder);
  }

  std::vector<std::string> keys() const override {
    return {"type",          "context_window_size", "prefill_chunk_size",
            "conv_template", "system_message",      "stop_token_ids"};
  }

  std::string ChooseType(const proto::Output& keys, const Grid& wanted) const override {
    if (keys.has_type()) return std::string(FindType(keys.type()).name);
    if (wanted.is_float() || !wanted.symmetric || wanted.bits < 3) {
      throw InputError(
          "format mlc has no type for this scheme; use symmetric W3A16, W4A16 or W8A16, or give "
          "the "
          "output a 'type' such as q4f16_1");
    }
    return std::format("q{}f{}_1", wanted.bits, wanted.bits == 8 ? 32 : 16);
  }

  OutputScope Scope(const proto::Output& keys, const Checkpoint& checkpoint,
                    std::set<std::string>& notes) const override {
    const ModelConfig& config = checkpoint.config;
    CheckModel(config);
    const ChatSetup& chat = ChatSetupOf(checkpoint);
    ChatConfig(keys, config, chat.files, chat.vocabulary);
    table::NoteContext(keys, config, RunsWindows(keys, config), notes);
    const Type& type = FindType(keys.type());
    if (type.bits == 8) {
      notes.insert("MLC compiles q8f32_1 only once it is registered there; docs/mlc.md says how");
    }
    return {.quantizes = type.bits > 0,
            .grids = {type.grid()},
            .quantizes_head = true,
            .encodes_plainly = true,
            .has_mtp = false};
  }

  void Check(const OutputSpec& output, const Architecture& /*architecture*/,
             std::set<std::string>& /*notes*/) const override {
    for (const proto::PlannedLayer& layer : output.planned.layers()) {
      if (!layer.skipped()) continue;
      throw InputError(
          "format mlc quantizes every layer, so it cannot leave {} to '{}'; remove that, or give "
          "output '{}' 'quantize: {{skip: []}}'",
          layer.name(), layer.reason(), output.keys.name());
    }
  }

  // A recipe that neither calibrates nor evaluates asks for no more than a conversion.
  std::vector<std::string> PlanChecks(const OutputSpec& output, OutputJobs& jobs) const override {
    const Type& type = FindType(output.keys.type());
    if (!type.half || !(jobs.evaluates() || output.method->reads_hidden)) return {};
    return {PlanRangeCheck(output, /*wide_residual=*/false,
                           type.bits > 0 ? "'type: q4f32_1'" : "'type: q0f32'", jobs)};
  }

  std::vector<Entry> Entries(const std::string& family, const Architecture& a,
                             const Unit& unit) const override {
    if (unit.span != Unit::kHead) return BlockEntries(ModelType(family), a, unit);
    std::vector<Entry> entries = {table::Embedding("model.embed_tokens.weight", a),
                                  table::Norm("model.norm.weight", a.final_norm(), a.width, a)};
    // MLC's Mistral cannot tie.
    if (!a.tied || family == "mistral") entries.push_back(table::Head("lm_head.weight", a));
    return entries;
  }

  table::Filing filing() const override { return {.file_bytes = 32 << 20, .sums = true}; }

  ChooseEncoding Encodings(const OutputSpec& output, const Checkpoint& checkpoint) const override {
    return [&type = FindType(output.keys.type()), &checkpoint](const Entry& entry, const Unit&) {
      if (entry.kind != Entry::kSmall && type.bits > 0) return std::string(type.name);
      const bool is_wide =
          entry.name.ends_with(kDeltaLogRates) || entry.name.ends_with(kDeltaBiases);
      if (type.half && !is_wide) return std::string("F16");
      // MLC stores all of fp32 in bf16. Here that is done only where it loses nothing.
      const bool fits =
          !entry.changes_values() && std::ranges::all_of(entry.sources, [&](const auto& own) {
            return checkpoint.tensors.at(own.tensor).type.dtype == "BF16";
          });
      return std::string(fits ? "BF16" : "F32");
    };
  }

  const table::Encoding& FindEncoding(const std::string& name) const override {
    const table::Encoding* floats = table::FindFloatEncoding(name);
    return floats != nullptr ? *floats : EncodingOf(FindType(name));
  }

  uint64_t JoinedBytes(const Checkpoint& checkpoint,
                       const std::vector<proto::SourceFile>& side_files) const override {
    // In both copies of the index.
    constexpr uint64_t kEntryBytes = 700;
    uint64_t bytes = kEntryBytes * checkpoint.tensors.size();
    for (const proto::SourceFile& file : side_files) {
      if (std::ranges::contains(kTokenizerFiles, file.name())) bytes += file.size();
    }
    return bytes;
  }

  void Join(const table::Joined& joined, JobContext& job) const override {
    const nlohmann::ordered_json config =
        ChatConfig(joined.keys, joined.config, joined.files,
                   ReadVocabulary(joined.files, joined.config.architecture.vocabulary));
    WriteFile(job.Output(kConfigFile), config.dump(2) + "\n");
    for (const std::string name : config["tokenizer_files"])
      WriteFile(job.Output(name), joined.files.at(name));
    WriteTensorCache(joined.parts, FindType(joined.keys.type()), job);
  }

  std::optional<FoundFolder> Recognize(const ModelFolder& folder,
                                       std::set<std::string>& /*notes*/) const override {
    if (!folder.Has(kConfigFile)) return std::nullopt;
    TypeOf(nlohmann::json::parse(folder.read_file(kConfigFile)));
    FoundFolder found{{kConfigFile}};
    std::ranges::copy_if(
        folder.names, std::back_inserter(found.files), [](const std::string& name) {
          return name.ends_with("-cache.json") || name.starts_with("params_shard_");
        });
    return found;
  }

  std::unique_ptr<PackedModel> Open(const Files& files,
                                    const Architecture& architecture) const override {
    const nlohmann::json config = nlohmann::json::parse(ReadFile(files.at(kConfigFile)));
    return table::ReadBack(*this, config.at("model_type"), architecture,
                           ReadTensorCache(files, TypeOf(config)));
  }
};

}  // namespace
}  // namespace mlc

const Format& MlcFormat() {
  static const mlc::Mlc kFormat;
  return kFormat;
}

}  // namespace quarry
