// CheckpointFormat's share of planning.

#include <algorithm>

#include "stages/formats/checkpoint/checkpoint_format.h"
#include "stages/formats/checkpoint/shards.h"
#include "stages/messages.h"

namespace quarry {
namespace {

// A quantization_config has patterns for its layers, and may name each.
constexpr uint64_t kConfigBytes = 4000;
constexpr uint64_t kConfigBlockBytes = 500;

// Of the tensors' entries in headers and, if there are shards, in their index.
uint64_t ListBytes(const TensorShapes& kept, const LayerGrids& grids, const Layout& layout,
                   bool has_shards) {
  const auto entry = [&](size_t name) { return has_shards ? 2 * name + 130 : name + 74; };
  uint64_t bytes = 0;
  for (const auto& [name, shape] : kept) bytes += entry(name.size());
  for (const auto& [layer, grid] : grids) {
    // Only the names count.
    for (const auto& [suffix, type] : layout.Tensors(FromMessage(grid), 0, 0))
      bytes += entry(layer.size() + 1 + suffix.size());
  }
  return bytes;
}

uint64_t PackedBytes(const Layout& layout, const Grid& grid, int64_t outputs, int64_t inputs) {
  uint64_t bytes = 0;
  for (const auto& [suffix, type] : layout.Tensors(grid, outputs, inputs)) bytes += type.bytes();
  return bytes;
}

JobSpec PackSpec(const Architecture& architecture, const Layout& layout, const TunedLayers& tuned) {
  JobSpec spec{.label = "pack " + tuned.label, .inputs = {{"quantized", tuned.key}}};
  const std::vector<LayerSet> sets = LayerSets(architecture, tuned.unit);
  for (const auto& [set, grid] : SetGrids(sets, tuned.grids)) {
    for (const Layer& layer : sets[set].layers) {
      const uint64_t own = PackedBytes(layout, grid, layer.outputs, sets[set].inputs);
      spec.result_bytes += own;
      spec.memory_bytes = std::max(spec.memory_bytes, 3 * own);
    }
  }
  spec.cost = CopyCost(spec.result_bytes);
  return spec;
}

}  // namespace

OutputScope CheckpointFormat::Scope(const proto::Output& /*keys*/, const Checkpoint& /*checkpoint*/,
                                    std::set<std::string>& /*notes*/) const {
  return {.has_rest = true};
}

void CheckpointFormat::Check(const OutputSpec& output, const Architecture& architecture,
                             std::set<std::string>& notes) const {
  ChooseLayout(architecture, output.grids, notes);
}

PlannedFolder CheckpointFormat::Plan(const OutputSpec& output,
                                     const std::vector<TunedLayers>& tuned,
                                     OutputJobs& jobs) const {
  const Architecture& architecture = jobs.checkpoint().config.architecture;
  std::set<std::string> noted;
  const std::string layout = ChooseLayout(architecture, output.grids, noted);
  const auto begin = [&](auto task, const LayerGrids& grids) {
    task.set_format(name());
    task.set_format_version(version());
    task.set_layout(layout);
    *task.mutable_layers() = grids;
    return task;
  };

  JobSpec whole{.label = "assemble " + output.keys.name()};
  for (const TunedLayers& own : tuned) {
    const JobSpec spec = PackSpec(architecture, FindLayout(layout), own);
    whole.inputs.emplace(std::to_string(whole.inputs.size()),
                         jobs.Add(kPackStage, begin(proto::PackTask(), own.grids), spec));
    whole.result_bytes += spec.result_bytes;
  }

  proto::AssembleTask task = begin(proto::AssembleTask(), output.grids);
  TensorShapes kept;
  for (const auto& [tensor, stored] : jobs.checkpoint().tensors) kept[tensor];
  *task.mutable_source() = jobs.Weights(kept);
  for (const auto& [layer, grid] : output.grids) kept.erase(layer + ".weight");
  whole.source_bytes = jobs.Bytes(kept);
  whole.result_bytes += whole.source_bytes;
  for (const proto::SourceFile& file : jobs.SideFiles()) {
    whole.result_bytes += (*task.add_files() = file).size();
  }
  whole.result_bytes +=
      ListBytes(kept, output.grids, FindLayout(layout), whole.result_bytes > kShardBytes) +
      kConfigBytes + kConfigBlockBytes * architecture.blocks;
  whole.cost = CopyCost(whole.result_bytes);
  return {jobs.Add(kAssembleStage, task, whole), whole.result_bytes};
}

}  // namespace quarry
