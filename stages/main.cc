// quarry-stage THREADS SAVE_SECONDS MEMORY_LIMIT: a worker's child, with the worker on standard
// input. A limit of 0 bytes is none.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <format>
#include <iostream>
#include <ranges>

#include "hub/digest_memo.h"
#include "model/cpu/parallel.h"
#include "model/sizes.h"
#include "stages/description.h"
#include "stages/stages.h"
#include "worker/memory.h"
#include "worker/stage_host.h"

namespace quarry {
namespace {

Stage FindStage(std::string_view name, uint32_t version) {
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
  });
  static_assert(std::ranges::equal(kFunctions | std::views::keys, kStages));
  for (const auto& [description, stage] : kFunctions) {
    if (description.name != name || description.version != version) continue;
    return [run = stage](JobContext& job) {
      SetFrugal(job.frugal());
      RelocateSources(job.source_paths());
      run(job);
    };
  }
  throw std::runtime_error(
      std::format("this worker lacks version {} of the stage '{}'; use the coordinator's build",
                  version, name));
}

}  // namespace
}  // namespace quarry

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "quarry-stage is started by `quarry worker`\n";
    return 2;
  }
  try {
    quarry::SetUpCpu(std::stoi(argv[1]));
    if (const uint64_t limit = std::stoull(argv[3]); limit > 0) quarry::LimitMemory(limit);
    quarry::HostStages(quarry::Channel(STDIN_FILENO), quarry::FindStage, std::stod(argv[2]));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "quarry-stage: " << error.what() << '\n';
    return 1;
  }
}
