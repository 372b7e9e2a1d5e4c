#include <format>

#include "stages/formats/checkpoint/checkpoint_format.h"
#include "stages/stages.h"

namespace quarry {
namespace {

template <typename Task>
const CheckpointFormat& FormatOf(const Task& task) {
  const CheckpointFormat& format = FindCheckpointFormat(task.format());
  if (format.version() == task.format_version()) return format;
  throw std::runtime_error(std::format(
      "this worker has another version of {}; use the coordinator's build", task.format()));
}

}  // namespace

void RunPack(JobContext& job) {
  const auto task = job.Settings<proto::PackTask>();
  FormatOf(task).Pack(task, ReadSafetensorsIndex(job.Input("quantized", kQuantizedFile)), job);
}

void RunAssemble(JobContext& job) {
  const auto task = job.Settings<proto::AssembleTask>();
  FormatOf(task).Assemble(task, job);
}

}  // namespace quarry
