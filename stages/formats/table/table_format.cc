#include "stages/formats/table/table_format.h"

#include <format>

#include "stages/formats/table/runtime.h"
#include "stages/messages.h"

namespace quarry::table {
namespace {

// A job converts a band of rows at a time.
constexpr uint64_t kExportBytes = 50'000'000;
// To hold a vocabulary and write it out, for each byte of the side files.
constexpr uint64_t kJoinBytes = 8;

// Those that the output has.
std::vector<Unit> UnitsOf(const OutputSpec& output, const Architecture& a) {
  std::vector<Unit> units = {{.span = Unit::kHead}};
  std::ranges::copy(MainUnits(a), std::back_inserter(units));
  if (output.scope.has_mtp) std::ranges::copy(MtpUnits(a), std::back_inserter(units));
  return units;
}

class FolderPlanner {
 public:
  FolderPlanner(const TableFormat& format, const OutputSpec& output,
                const std::vector<TunedLayers>& tuned, OutputJobs& jobs)
      : format_(format),
        output_(output),
        tuned_(tuned),
        jobs_(jobs),
        config_(jobs.checkpoint().config),
        a_(config_.architecture),
        choose_(format.Encodings(output, jobs.checkpoint())) {}

  PlannedFolder Plan() && {
    for (const Unit& unit : UnitsOf(output_, a_)) {
      proto::TablePart part;
      *part.mutable_unit() = ToMessage(unit);
      for (const Entry& entry : format_.Entries(config_.family, a_, unit)) {
        if (unit.span == Unit::kHead && entry.kind == Entry::kMatrix) {
          AddLarge(entry, unit);
        } else {
          (*part.mutable_encodings())[entry.name] = choose_(entry, unit);
        }
      }
      Add(part, unit.span == Unit::kHead ? "the last norm" : UnitName(a_, unit));
    }

    *join_.mutable_keys() = output_.keys;
    join_.mutable_keys()->set_format(format_.name());
    join_.mutable_keys()->clear_name();
    join_.mutable_keys()->clear_quantize();
    join_.set_architecture(ToJson(a_));
    JobSpec spec{.label = "join " + output_.keys.name()};
    AddParts(spec.inputs, "parts", parts_);
    const std::vector<proto::SourceFile> files = jobs_.SideFiles();
    spec.result_bytes = format_.JoinedBytes(jobs_.checkpoint(), files);
    uint64_t read = 0;
    for (const proto::SourceFile& file : files) {
      read += (*join_.add_files() = file).size();
      if (IsLicence(file.name())) spec.result_bytes += file.size();
    }
    spec.cost = 10 * CopyCost(read);
    spec.memory_bytes = kJoinBytes * read;
    return {jobs_.Add(kJoinStage, join_, spec), bytes_ + spec.result_bytes};
  }

 private:
  // The embedding or the head, which can be a quarter of a model.
  void AddLarge(const Entry& entry, const Unit& unit) {
    constexpr int64_t kPartWeights = 1 << 24;
    constexpr int64_t kMostParts = 32;
    const int64_t count =
        !format_.filing().cuts_entries
            ? 1
            : std::min(kMostParts, 1 + entry.rows() * entry.width() / kPartWeights);
    const std::string name =
        entry.sources[0].tensor == a_.embedding() ? "the embedding" : "the head";
    proto::TablePart part;
    *part.mutable_unit() = ToMessage(unit);
    (*part.mutable_encodings())[entry.name] = choose_(entry, unit);
    for (int64_t i = 0; i < count; ++i) {
      part.set_first_row(i * entry.rows() / count);
      part.set_rows((i + 1) * entry.rows() / count - part.first_row());
      Add(part, count == 1 ? name : std::format("part {}/{} of {}", i + 1, count, name));
    }
  }

  void Add(const proto::TablePart& part, const std::string& name) {
    const Part laid = format_.Lay(config_.family, a_, part);
    JobSpec spec{.label = std::format("export {} of {}", name, output_.keys.name()),
                 .memory_bytes = kExportBytes};
    std::set<std::string> layers;
    TensorShapes tensors;
    for (const Part::Item& item : laid.items) {
      for (const Entry::Source& source : item.entry.sources) {
        layers.insert(source.layer);
        tensors[source.tensor];
      }
      const int64_t values = item.rows * item.entry.width();
      spec.cost += format_.FindEncoding(item.encoding).cost() * static_cast<double>(values);
      spec.source_bytes += sizeof(uint16_t) * values;
    }
    Parts inputs;
    for (const TunedLayers& own : tuned_) {
      if (layers.contains(own.grids.begin()->first)) inputs.push_back(own.key);
    }
    AddParts(spec.inputs, output_.method->weighs ? "importance" : "quantized", inputs);
    for (const uint64_t size : laid.sizes) spec.result_bytes += size;
    spec.cost += CopyCost(spec.result_bytes);
    bytes_ += spec.result_bytes;

    proto::ExportTask task;
    task.set_format(format_.name());
    task.set_family(config_.family);
    *task.mutable_weights() = jobs_.Weights(tensors);
    *task.mutable_part() = *join_.add_parts() = part;
    parts_.push_back(jobs_.Add(kExportStage, task, spec));
  }

  const TableFormat& format_;
  const OutputSpec& output_;
  const std::vector<TunedLayers>& tuned_;
  OutputJobs& jobs_;
  const ModelConfig& config_;
  const Architecture& a_;
  TableFormat::ChooseEncoding choose_;
  proto::JoinTask join_;
  Parts parts_;
  uint64_t bytes_ = 0;
};

}  // namespace

void TableFormat::NameTypes(OutputSpec& output, const Checkpoint& checkpoint) const {
  const Architecture& a = checkpoint.config.architecture;
  const ChooseEncoding choose = Encodings(output, checkpoint);
  std::map<std::string, std::string> types;
  for (const Unit& unit : UnitsOf(output, a)) {
    for (const Entry& entry : Entries(checkpoint.config.family, a, unit)) {
      if (entry.kind == Entry::kSmall) continue;
      const std::string type = choose(entry, unit);
      for (const auto& [tensor, layer] : entry.sources) {
        if (!layer.empty()) types[layer] = type;
        types[tensor.substr(0, tensor.rfind('.'))] = type;
      }
    }
  }
  for (proto::PlannedLayer& layer : *output.planned.mutable_layers()) {
    layer.set_type(types.extract(layer.name()).mapped());
    // The format rounds what the tuner leaves.
    if (layer.scheme().empty() && FindFloatEncoding(layer.type()) == nullptr) layer.clear_reason();
    if (output.scope.always_encodes && !layer.overridden()) layer.clear_scheme();
  }
  for (const auto& [name, type] : types) {
    proto::PlannedLayer& layer = *output.planned.add_layers();
    layer.set_name(name);
    layer.set_type(type);
  }
}

PlannedFolder TableFormat::Plan(const OutputSpec& output, const std::vector<TunedLayers>& tuned,
                                OutputJobs& jobs) const {
  return FolderPlanner(*this, output, tuned, jobs).Plan();
}

Part TableFormat::Lay(const std::string& family, const Architecture& architecture,
                      const proto::TablePart& part) const {
  const Filing rules = filing();
  Part laid{.sizes = {0}};
  for (Entry& entry : Entries(family, architecture, FromMessage(part.unit()))) {
    if (!part.encodings().contains(entry.name)) continue;
    Part::Item item{.encoding = part.encodings().at(entry.name),
                    .first_row = part.first_row(),
                    .rows = part.rows() > 0 ? part.rows() : entry.rows()};
    for (const uint64_t row_bytes : FindEncoding(item.encoding).RowBytes(entry.width())) {
      uint64_t bytes = item.rows * row_bytes;
      if (item.first_row + item.rows == entry.rows()) {
        bytes += (rules.alignment - entry.rows() * row_bytes % rules.alignment) % rules.alignment;
      }
      if (laid.sizes.back() > 0 && laid.sizes.back() + bytes > rules.file_bytes)
        laid.sizes.push_back(0);
      item.places.push_back({laid.sizes.size() - 1, laid.sizes.back(), row_bytes});
      laid.sizes.back() += bytes;
    }
    item.entry = std::move(entry);
    laid.items.push_back(std::move(item));
  }
  return laid;
}

const TableFormat& FindTableFormat(std::string_view name) {
  return dynamic_cast<const TableFormat&>(FindFormat(name));
}

}  // namespace quarry::table
