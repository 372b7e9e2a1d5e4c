#pragma once

#include "stages/stage.h"

namespace quarry {

// One for each message of proto/tasks.proto, in the folder of the same name.
void RunFetch(JobContext& job);
void RunCheck(JobContext& job);
void RunCalibrate(JobContext& job);
void RunSample(JobContext& job);
void RunCacheInputs(JobContext& job);
void RunEval(JobContext& job);
void RunTune(JobContext& job);
void RunPack(JobContext& job);
void RunAssemble(JobContext& job);
void RunScore(JobContext& job);

}  // namespace quarry
