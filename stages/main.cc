// quarry-stage THREADS SAVE_SECONDS MEMORY_LIMIT DEVICE: a worker's child, with the worker on
// standard input. A limit of 0 bytes is none.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <format>
#include <iostream>
#include <ranges>

#include "hub/digest_memo.h"
#include "model/cpu/parallel.h"
#include "model/sizes.h"
#include "stages/abilities.h"
#include "stages/device.h"
#include "stages/stages.h"
#include "worker/memory.h"
#include "worker/stage_host.h"

namespace quarry {
namespace {

Stage FindStage(const WorkerDevice& device, std::string_view name, uint32_t version) {
  constexpr auto kFunctions = std::to_array<std::pair<StageDescription, void (*)(JobContext&)>>({
      {kCheckStage, RunCheck},
      {kCheckRangeStage, RunCheckRange},
      {kConfigureOnnxStage, RunConfigureOnnx},
      {kCalibrateStage, RunCalibrate},
      {kSampleStage, RunSample},
      {kCacheInputsStage, RunCacheInputs},
      {kTuneStage, RunTune},
      {kPackStage, RunPack},
      {kAssembleStage, RunAssemble},
      {kExportOnnxStage, RunExportOnnx},
      {kBuildMtpStage, RunBuildMtp},
      {kJoinOnnxStage, RunJoinOnnx},
      {kExportStage, RunExport},
      {kJoinStage, RunJoin},
      {kAdoptStage, RunAdopt},
      {kEvalStage, RunEval},
      {kScoreStage, RunScore},
      {kPassageStage, RunPassage},
      {kQuestionsStage, RunQuestions},
      {kDraftStage, RunDraft},
      {kAnswerStage, RunAnswer},
      {kSummarizeStage, RunSummarize},
      {kSensitivityStage, RunSensitivity},
  });
  static_assert(std::ranges::equal(kFunctions | std::views::keys, kStages));
  for (const auto& [description, stage] : kFunctions) {
    if (description.name != name || description.version != version) continue;
    return [&device, run = stage, suits_gpu = description.suits_gpu](JobContext& job) {
      SetFrugal(job.frugal());
      RelocateSources(job.source_paths());
      suits_gpu ? device.Run(run, job) : run(job);
    };
  }
  throw std::runtime_error(
      std::format("this worker lacks version {} of the stage '{}'; use the coordinator's build",
                  version, name));
}

}  // namespace
}  // namespace quarry

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "quarry-stage is started by `quarry worker`\n";
    return 2;
  }
  try {
    quarry::SetUpCpu(std::stoi(argv[1]));
    const quarry::Channel channel(STDIN_FILENO);
    const std::string name = argv[4];
    quarry::WorkerDevice device;
    if (name != "cpu" && !quarry::ReportOpening(channel, [&] { device.Open(name); })) return 1;
    // A device's driver maps far more than it uses, and the limit would count all of that.
    const uint64_t limit = std::stoull(argv[3]);
    if (limit > 0 && device.shares_host_memory()) quarry::LimitMemory(limit);
    quarry::HostStages(channel, std::bind_front(quarry::FindStage, std::cref(device)),
                       std::stod(argv[2]));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "quarry-stage: " << error.what() << '\n';
    return 1;
  }
}
