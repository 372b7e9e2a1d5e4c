#include "stages/formats/gguf/gguf.h"

#include "stages/formats/gguf/contents.h"
#include "stages/formats/gguf/entries.h"
#include "stages/formats/gguf/mix.h"
#include "stages/formats/gguf/model_keys.h"
#include "stages/formats/gguf/tokenizer_keys.h"
#include "stages/formats/table/read_back.h"
#include "stages/formats/table/runtime.h"
#include "store/pieces.h"

namespace quarry {
namespace gguf {
namespace {

using table::Entry;

// Tools that download from the Hub choose a file by the type in its name.
std::string FileName(const FileType& type) { return std::format("model-{}.gguf", type.name); }

class Gguf final : public table::TableFormat {
 public:
  std::string_view name() const override { return "gguf"; }
  std::vector<std::string> keys() const override { return {"type", "context_window_size", "mtp"}; }

  std::string Usage(const proto::Output& keys, const std::string& folder) const override {
    return std::format("With llama.cpp:\n\n```sh\nllama-cli -m {}/{}\n```\n", folder,
                       FileName(FindFileType(keys.type())));
  }

  std::string ChooseType(const proto::Output& keys, const Grid& wanted) const override {
    if (keys.has_type()) return std::string(FindFileType(keys.type()).name);
    if (const std::optional<ggml_type> type = TypeFor(wanted)) return NameOf(*type);
    throw InputError(
        "format gguf has no type for this scheme; use W4A16 or symmetric W8A16, or give the output "
        "a 'type' such as Q4_K_M");
  }

  OutputScope Scope(const proto::Output& keys, const Checkpoint& checkpoint,
                    std::set<std::string>& notes) const override {
    const ModelConfig& config = checkpoint.config;
    CheckModel(config);
    Classify(ChatSetupOf(checkpoint).vocabulary);
    table::NoteContext(keys, config, RunsWindows(config), notes);
    const FileType& type = FindFileType(keys.type());
    return {.quantizes = type.quantizes(),
            .grids = TunableGrids(type.usual),
            .encodes_plainly = true,
            .always_encodes = type.is_k(),
            .has_mtp = HasMtp(keys, config.architecture)};
  }

  void Check(const OutputSpec& output, const Architecture& a,
             std::set<std::string>& /*notes*/) const override {
    if (Encodes(output) || !MovesValueHeads(a) || a.delta.value_width % 32 == 0) return;
    for (const auto& [layer, grid] : output.grids) {
      if (!layer.ends_with("linear_attn.out_proj")) continue;
      throw InputError(
          "format gguf moves value heads of {} channels, which would split tuned groups of 32; "
          "skip "
          "'*.linear_attn.out_proj', or use 'method: rtn' or a K type",
          a.delta.value_width);
    }
  }

  std::vector<Entry> Entries(const std::string& family, const Architecture& architecture,
                             const Unit& unit) const override {
    return ListEntries(family, architecture, unit);
  }

  table::Filing filing() const override {
    return {.alignment = GGUF_DEFAULT_ALIGNMENT, .cuts_entries = true};
  }

  ChooseEncoding Encodings(const OutputSpec& output, const Checkpoint& checkpoint) const override {
    return [mix = Mix(output, checkpoint)](const Entry& entry, const Unit& unit) {
      return NameOf(mix.TypeOf(entry, unit));
    };
  }

  const table::Encoding& FindEncoding(const std::string& name) const override {
    return EncodingOf(TypeNamed(name));
  }

  uint64_t JoinedBytes(const Checkpoint& checkpoint,
                       const std::vector<proto::SourceFile>& /*side_files*/) const override {
    constexpr uint64_t kSmallKeyBytes = 2000;
    constexpr uint64_t kEntryBytes = 80;
    const ChatSetup& chat = ChatSetupOf(checkpoint);
    return TokenizerBytes(chat.vocabulary, checkpoint.config.architecture.vocabulary) +
           ReadChatTemplate(chat.files).size() + kSmallKeyBytes +
           kEntryBytes * checkpoint.tensors.size();
  }

  void Join(const table::Joined& joined, JobContext& job) const override {
    const FileType& type = FindFileType(joined.keys.type());
    Header header;
    header.SetText(kArchitectureKey, ArchitectureName(joined.config.family));
    header.SetText("general.type", "model");
    header.SetCount("general.file_type", type.number);
    header.SetCount("general.quantization_version", GGML_QNT_VERSION);
    SetModelKeys(joined.keys, joined.config, header);
    SetTokenizerKeys(joined.files, joined.config.architecture.vocabulary, header);

    const std::string file = FileName(type);
    for (size_t i = 0; i < joined.parts.size(); ++i) {
      job.Keep(PieceName(file, 1 + i), PartName("parts", i), table::Part::FileName(0));
      for (const table::Part::Item& item : joined.parts[i].items) {
        if (item.first_row == 0)
          header.AddTensor(item.entry.name, TypeNamed(item.encoding), item.entry.shape);
      }
    }
    WriteFile(job.Output(PieceName(file, 0)), header.Bytes());
  }

  std::optional<FoundFolder> Recognize(const ModelFolder& folder,
                                       std::set<std::string>& /*notes*/) const override {
    FoundFolder found;
    std::ranges::copy_if(folder.names, std::back_inserter(found.files),
                         [](const std::string& name) {
                           return name.ends_with(".gguf") && !name.starts_with("mmproj");
                         });
    if (found.files.empty()) return std::nullopt;
    RequireOneModel(found.files);
    return found;
  }

  std::unique_ptr<PackedModel> Open(const Files& files,
                                    const Architecture& architecture) const override {
    const Contents contents = ReadContents(files);
    const auto find = [&](const Entry& entry) -> std::optional<table::StoredEntry> {
      if (!contents.tensors.contains(entry.name)) return std::nullopt;
      return contents.tensors.at(entry.name);
    };
    const std::string mtp = std::format("blk.{}.nextn.eh_proj.weight", architecture.blocks);
    return table::ReadBack(*this, contents.family, architecture, find,
                           contents.tensors.contains(mtp));
  }
};

}  // namespace
}  // namespace gguf

const Format& GgufFormat() {
  static const gguf::Gguf kFormat;
  return kFormat;
}

}  // namespace quarry
