#include "stages/tune/tune.h"

#include "quant/importance.h"
#include "quant/method.h"
#include "quant/method_description.h"
#include "quant/samples.h"
#include "stages/hidden.h"
#include "stages/job_weights.h"
#include "stages/messages.h"
#include "stages/stages.h"
#include "stages/tune/measure.h"
#include "stages/tune/problem.h"

namespace quarry {

namespace {

TuningProblem Pose(const proto::TuneTask& task, const JobWeights& weights, const JobContext& job) {
  TuningProblem problem = BlankProblem(weights, FromMessage(task.unit()));
  problem.iterations = task.iterations();
  problem.batch_size = task.batch_size();
  problem.seed = task.seed();
  problem.grids = SetGrids(LayerSets(problem.architecture, problem.unit), task.layers());
  TORCH_CHECK(FindMethod(task.method()).version == task.method_version(),
              "this worker has another version of ", task.method(),
              "; use the coordinator's build");
  const auto open = [&](const char* name) {
    return job.Parts(name, kHiddenFile).empty() ? TensorParts() : OpenParts(job, name);
  };
  problem.hidden = open("hidden");
  problem.clean = open("clean");
  problem.target = open("target");
  return problem;
}

}  // namespace

QuantizedLayers Tune(const proto::TuneTask& task, JobContext& job) {
  const JobWeights weights(task.weights(), job);
  TuningProblem problem = Pose(task, weights, job);
  HiddenWriter next(UnitName(problem.architecture, problem.unit), kStoredType);
  for (size_t part = 0; const fs::path& path : job.ByProducts(kHiddenFile)) {
    next.AddPart(path, problem.hidden.parts().at(part++).type.shape);
    problem.pass_on = std::bind_front(&HiddenWriter::Write, &next);
  }
  LossRecorder recorder(job);
  QuantizedLayers layers = Quantize(task.method(), problem, recorder);
  Measure(problem, layers, recorder.losses(), job);
  return layers;
}

void RunTune(JobContext& job) {
  const auto task = job.Settings<proto::TuneTask>();
  if (FindMethod(task.method()).weighs) {
    const JobWeights weights(task.weights(), job);
    SaveTensors(job.Output(kImportanceFile), MeasureImportance(Pose(task, weights, job), job));
  } else {
    WriteQuantizedLayers(job.Output(kQuantizedFile), Tune(task, job));
  }
}

}  // namespace quarry
