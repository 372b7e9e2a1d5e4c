#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "proto/job.pb.h"
#include "stages/description.h"

namespace quarry {

// Those that the coordinator runs.
inline constexpr std::array kCoordinatorStages = {kFetchStage, kPublishStage};

// Those that workers run.
inline constexpr std::array kStages = {
    kCheckStage,       kCheckRangeStage, kConfigureOnnxStage, kCalibrateStage, kSampleStage,
    kCacheInputsStage, kTuneStage,       kPackStage,          kAssembleStage,  kExportOnnxStage,
    kBuildMtpStage,    kJoinOnnxStage,   kExportStage,        kJoinStage,      kAdoptStage,
    kEvalStage,        kScoreStage,      kPassageStage,       kQuestionsStage, kDraftStage,
    kAnswerStage,      kSummarizeStage,  kSensitivityStage};

// An ability is a stage, a method or a format with its version: "tune/3". A worker gets only jobs
// for which it has all.

// From the job's stage and settings.
std::vector<std::string> AbilitiesFor(const proto::Job& job);

// Each between spaces.
std::string StageAbilities(std::span<const StageDescription> stages);
// All that a worker of this build has.
std::string WorkerAbilities();

}  // namespace quarry
