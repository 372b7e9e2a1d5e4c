#pragma once

#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/monitor.h"
#include "stages/description.h"

namespace quarry {

// Tensor "tokens": I32 [samples, tokens].
inline constexpr const char* kTokensFile = "tokens.safetensors";
// Tensor "hidden": [samples, tokens, width].
inline constexpr const char* kHiddenFile = "hidden.safetensors";
// See quant/quantized_layer.h.
inline constexpr const char* kQuantizedFile = "quantized.safetensors";
// See quant/importance.h.
inline constexpr const char* kImportanceFile = "importance.safetensors";

// File name -> where to read it.
using Files = std::map<std::string, fs::path>;

// The files of Hub data sets.
class DataPieces {
 public:
  virtual ~DataPieces() = default;

  // As ReadPiece of hub/dataset_pieces.h, through the coordinator. For the job's own thread.
  virtual std::string SourcePiece(const std::string& digest, uint64_t offset) const = 0;
};

// All that a running job sees of the world.
class JobContext : public Monitor, public DataPieces {
 public:
  // The stage's message from proto/tasks.proto.
  template <typename Task>
  Task Settings() const {
    Task task;
    if (!task.ParseFromString(settings())) throw std::runtime_error("unreadable job settings");
    return task;
  }
  virtual const std::string& settings() const = 0;

  // Whether an earlier attempt ran out of memory.
  virtual bool frugal() const = 0;

  // For each input, the names of its files.
  virtual std::map<std::string, std::vector<std::string>> inputs() const = 0;
  virtual bool HasInput(const std::string& name) const = 0;
  // Has the worker bring the file, if it has not yet. For the job's own thread.
  virtual fs::path Input(const std::string& name, const std::string& file) const = 0;

  Files AllOf(const std::string& name) const {
    Files files;
    const auto all = inputs();
    for (const std::string& file : all.at(name)) files[file] = Input(name, file);
    return files;
  }

  // Where the worker has put the outside files that the settings name, by digest.
  virtual std::map<std::string, std::string> source_paths() const = 0;

  // That file of each part of an input that comes in parts, of which there may be none.
  std::vector<fs::path> Parts(const std::string& name, const std::string& file) const {
    std::vector<fs::path> paths;
    while (HasInput(PartName(name, paths.size()))) {
      paths.push_back(Input(PartName(name, paths.size()), file));
    }
    return paths;
  }

  // Where to write the result's file `name`. The files are stored when the stage returns.
  virtual fs::path Output(const std::string& name) = 0;
  // Makes an input's file the result's file `name`, without a copy.
  virtual void Keep(const std::string& name, const std::string& input, const std::string& file) = 0;
  virtual void SetMetric(const std::string& name, double value) = 0;
  // Has later runs do the job again.
  virtual void SetProvisional() = 0;

  // The same for a file of each result that the job is asked to make on its way, if any.
  virtual std::vector<fs::path> ByProducts(const std::string& name) = 0;
};

// A stage is a pure function of its settings and inputs. It fails by throwing.
using Stage = std::function<void(JobContext& job)>;

}  // namespace quarry
