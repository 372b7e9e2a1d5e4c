#include "base/error.h"
#include "hub/digest_memo.h"
#include "proto/adopt.pb.h"
#include "stages/formats/format.h"
#include "stages/stages.h"

namespace quarry {
namespace {

void CheckLayer(const std::string& name, const QuantizedLayer& layer,
                const std::vector<int64_t>& shape) {
  if (shape != std::vector{layer.outputs, layer.inputs})
    throw InputError("{} has another shape than in the source", name);
  if (layer.grid.group_size < 1 || std::ssize(layer.codes) != layer.outputs * layer.words() ||
      std::ssize(layer.scales) != layer.outputs * layer.groups() ||
      layer.zeros.size() != layer.scales.size()) {
    throw InputError("{} has codes, scales and zero points that do not fit each other", name);
  }
}

void CheckModel(const PackedModel& model, Architecture a, Monitor& monitor) {
  if (model.tensors().empty())
    throw InputError(
        "a graph that another tool wrote is scored only if it is for the CPU, and on no tasks");
  const bool tied =
      !model.tensors().contains(a.head_layer + ".weight") && !model.Unpack(a.head_layer);
  if (tied && !a.tied)
    monitor.Note("a folder has no head, though the source has; its embedding is scored as one");
  a.tied = tied;
  for (const auto& [name, shape] : ModelTensors(a)) {
    monitor.ReportProgress(1, std::nullopt);
    if (name.starts_with("mtp.")) continue;
    const auto layer =
        name.ends_with(".weight") ? model.Unpack(name.substr(0, name.rfind('.'))) : std::nullopt;
    if (layer) {
      if (name == a.embedding()) throw InputError("its embedding is quantized");
      CheckLayer(name, *layer, shape);
    } else if (const auto found = model.tensors().find(name); found != model.tensors().end()) {
      RequireShape(name, found->second, shape);
      const std::string& type = found->second.type.dtype;
      if (type != "BF16" && type != "F16" && type != "F32")
        throw InputError("{} has type {}, but no scales of its own", name, type);
    } else {
      throw InputError("it lacks {}", name);
    }
  }
}

}  // namespace

void RunAdopt(JobContext& job) {
  const auto task = job.Settings<proto::AdoptTask>();
  Files files;
  for (const proto::SourceFile& file : task.files()) files[file.name()] = CheckedPath(file);
  const Architecture a = ArchitectureFromJson(task.architecture());
  try {
    const std::unique_ptr<PackedModel> model = FindFormat(task.format()).Open(files, a);
    if (!task.only_runs() || !model->tensors().empty()) CheckModel(*model, a, job);
  } catch (const std::system_error&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    throw InputError("'{}' cannot be scored as {} of this source: {}", task.name(), task.format(),
                     error.what());
  }
  for (const auto& [name, path] : files) {
    File::Create(job.Output(name)).WriteFrom(0, File::Open(path));
    job.ReportProgress(1, std::nullopt);
  }
}

}  // namespace quarry
