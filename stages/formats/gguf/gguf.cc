#include "stages/formats/gguf/gguf.h"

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

constexpr const char* kArchitectureKey = "general.architecture";

// The bytes of a file that is stored in pieces.
StoredTensor Concatenate(const std::vector<fs::path>& paths) {
  // By where each ends.
  std::map<uint64_t, StoredTensor> pieces;
  for (uint64_t end = 0; const fs::path& path : paths) {
    const auto size = static_cast<int64_t>(fs::file_size(path));
    pieces[end += size] = {{"U8", {size}}, path};
  }
  const TensorType type{"U8", {static_cast<int64_t>(pieces.rbegin()->first)}};
  const auto read = [pieces = std::move(pieces)](uint64_t offset, std::span<std::byte> bytes) {
    for (auto piece = pieces.upper_bound(offset); !bytes.empty(); ++piece) {
      if (piece == pieces.end()) throw std::runtime_error("a GGUF file ends early");
      const uint64_t left = piece->first - offset;
      const uint64_t count = std::min<uint64_t>(left, bytes.size());
      ReadBytes(piece->second, bytes.first(count), piece->second.type.bytes() - left);
      offset += count;
      bytes = bytes.subspan(count);
    }
  };
  return {.type = type, .path = paths.front(), .decoder = std::make_shared<TensorDecoder>(read)};
}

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
    Classify(
        ReadVocabulary(table::ReadChatFiles(checkpoint.folder), config.architecture.vocabulary));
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
    if (found.files.size() > 1)
      throw InputError("it has {} GGUF files; name one that is a whole model", found.files.size());
    return found.files.empty() ? std::nullopt : std::optional(found);
  }

  std::unique_ptr<PackedModel> Open(const Files& files,
                                    const Architecture& architecture) const override {
    StoredTensor whole;
    for (const auto& [file, pieces] : GroupPieces(files)) {
      if (file.ends_with(".gguf")) whole = Concatenate(pieces);
    }
    const gguf_context_ptr owner(gguf_init_from_file(whole.path.c_str(), {.no_alloc = true}));
    const gguf_context* header = owner.get();
    if (header == nullptr) throw std::runtime_error("the header of a GGUF file is damaged");
    const int64_t family = gguf_find_key(header, kArchitectureKey);
    if (family < 0 || gguf_get_kv_type(header, family) != GGUF_TYPE_STRING)
      throw std::runtime_error("a GGUF file names no architecture");
    const auto find = [&](const Entry& entry) {
      const int64_t index = gguf_find_tensor(header, entry.name.c_str());
      if (index < 0) throw std::runtime_error("a GGUF file lacks " + entry.name);
      StoredTensor bytes = whole;
      bytes.type = {"U8", {static_cast<int64_t>(gguf_get_tensor_size(header, index))}};
      bytes.offset = gguf_get_data_offset(header) + gguf_get_tensor_offset(header, index);
      if (bytes.offset + bytes.type.bytes() > whole.type.bytes())
        throw std::runtime_error("a GGUF file is cut short");
      return table::StoredEntry{NameOf(gguf_get_tensor_type(header, index)), {bytes}};
    };
    const std::string mtp = std::format("blk.{}.nextn.eh_proj.weight", architecture.blocks);
    return table::ReadBack(*this, gguf_get_val_str(header, family), architecture, find,
                           gguf_find_tensor(header, mtp.c_str()) >= 0);
  }
};

}  // namespace
}  // namespace gguf

const Format& GgufFormat() {
  static const gguf::Gguf kFormat;
  return kFormat;
}

}  // namespace quarry
