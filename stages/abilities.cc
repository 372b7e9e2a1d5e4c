#include "stages/abilities.h"

#include <format>

#include "stages/formats/checkpoint/checkpoint_format.h"

namespace quarry {
namespace {

std::string Ability(std::string_view name, uint32_t version) {
  return std::format("{}/{}", name, version);
}

}  // namespace

std::vector<std::string> AbilitiesFor(const proto::Job& job) {
  std::vector<std::string> abilities = {Ability(job.stage(), job.stage_version())};
  const auto parse = [&](const StageDescription& stage, auto& task) {
    return job.stage() == stage.name && task.ParseFromString(job.settings());
  };
  proto::TuneTask tune;
  if (proto::ExportOnnxTask task; parse(kExportOnnxStage, task)) tune = task.tuning();
  if (parse(kTuneStage, tune) || !tune.method().empty())
    abilities.push_back(Ability(tune.method(), tune.method_version()));
  if (proto::PackTask task; parse(kPackStage, task))
    abilities.push_back(Ability(task.format(), task.format_version()));
  if (proto::AssembleTask task; parse(kAssembleStage, task))
    abilities.push_back(Ability(task.format(), task.format_version()));
  return abilities;
}

std::string StageAbilities(std::span<const StageDescription> stages) {
  std::string all = " ";
  for (const StageDescription& stage : stages) all += Ability(stage.name, stage.version) + " ";
  return all;
}

std::string WorkerAbilities() {
  std::string all = StageAbilities(kStages);
  for (const MethodDescription& method : AllMethods())
    all += Ability(method.name, method.version) + " ";
  for (const Format* format : AllFormats()) {
    if (const auto* own = dynamic_cast<const CheckpointFormat*>(format))
      all += Ability(own->name(), own->version()) + " ";
  }
  return all;
}

}  // namespace quarry
