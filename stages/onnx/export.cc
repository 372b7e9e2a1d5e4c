#include "stages/formats/onnx/decoder.h"
#include "stages/formats/onnx/genai_config.h"
#include "stages/onnx/weights.h"
#include "stages/source_tensors.h"
#include "stages/stages.h"

namespace quarry {

using namespace onnx_export;

void RunConfigureOnnx(JobContext& job) {
  const auto task = job.Settings<proto::ConfigureOnnxTask>();
  const SideFiles files = ReadSideFiles(task.files());
  WriteFile(job.Output(kConfigFile), GenaiConfig(task, files).dump(2) + "\n");

  for (const auto& [name, content] : files) {
    // These describe a checkpoint.
    if (!name.ends_with("config.json")) WriteFile(job.Output(name), content);
  }
  WriteFile(job.Output("tokenizer_config.json"),
            TokenizerConfig(files, task.settings().context()).dump(2) + "\n");
  if (!files.contains("tokenizer.json")) {
    job.Note("the model has no tokenizer.json, so onnxruntime-genai will take only token ids");
  }
}

void RunExportOnnx(JobContext& job) {
  const auto task = job.Settings<proto::ExportOnnxTask>();
  const Graph graph = DescribeUnit(task);
  WriteModel(job.Output(kModelFile), graph.message());
  WriteWeights(graph, task, job.Output(kModelDataFile), job);
}

void RunBuildMtp(JobContext& job) {
  const auto task = job.Settings<proto::ExportOnnxTask>();
  const Graph graph = DescribeMtp(task, ReadModel(job.Input("ends", kModelFile)).graph());
  WriteModel(job.Output(kMtpFile), graph.message());
  WriteWeights(graph, task, job.Output(kMtpDataFile), job);
  WriteFile(job.Output(kConfigFile), MtpPatch(task, graph.message()).dump());
}

}  // namespace quarry
