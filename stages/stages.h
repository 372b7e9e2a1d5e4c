#pragma once

#include "stages/stage.h"

namespace quarry {

// One for each stage of proto/tasks.proto that workers run.
void RunCheck(JobContext& job);
void RunCheckRange(JobContext& job);
void RunCalibrate(JobContext& job);
void RunSample(JobContext& job);
void RunCacheInputs(JobContext& job);
void RunEval(JobContext& job);
void RunSensitivity(JobContext& job);
void RunTune(JobContext& job);
void RunPack(JobContext& job);
void RunAssemble(JobContext& job);
void RunConfigureOnnx(JobContext& job);
void RunExportOnnx(JobContext& job);
void RunBuildMtp(JobContext& job);
void RunJoinOnnx(JobContext& job);
void RunExport(JobContext& job);
void RunJoin(JobContext& job);
void RunAdopt(JobContext& job);
void RunScore(JobContext& job);
void RunPassage(JobContext& job);
void RunQuestions(JobContext& job);
void RunDraft(JobContext& job);
void RunAnswer(JobContext& job);
void RunSummarize(JobContext& job);

}  // namespace quarry
