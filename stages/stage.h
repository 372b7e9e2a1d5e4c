#pragma once

#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/file.h"

namespace quarry {

// Tensor "tokens": I32 [samples, tokens].
inline constexpr const char* kTokensFile = "tokens.safetensors";
// Tensor "hidden": [samples, tokens, width].
inline constexpr const char* kHiddenFile = "hidden.safetensors";
// See quant/quantized_layer.h.
inline constexpr const char* kQuantizedFile = "quantized.safetensors";

// File name -> where to read it.
using Files = std::map<std::string, fs::path>;

// All that a running job sees of the world. Call it from the job's own thread only.
class JobContext {
 public:
  virtual ~JobContext() = default;

  // The stage's message from proto/tasks.proto.
  template <typename Task>
  Task Settings() const {
    Task task;
    if (!task.ParseFromString(settings())) throw std::runtime_error("unreadable job settings");
    return task;
  }
  virtual const std::string& settings() const = 0;

  // Input name -> the files of that job's result.
  virtual const std::map<std::string, Files>& inputs() const = 0;

  // Where to write the result's file `name`. The files are stored when the stage returns.
  virtual fs::path Output(const std::string& name) = 0;
  virtual void SetMetric(const std::string& name, double value) = 0;

  // Cheap enough to call at every step.
  virtual void ReportProgress(double fraction, std::optional<double> loss) = 0;
  virtual void Log(std::string_view line) = 0;

  // What an earlier attempt at this job saved last.
  virtual std::optional<fs::path> saved_state() const = 0;

  // Call wherever the job could go on from. Has `write` fill a file, and makes that durable, if
  // a save is due: every 60 s, or less often where saving would take over 5 % of the time.
  virtual void SaveStateIfDue(const std::function<void(const fs::path&)>& write) = 0;
};

// A stage is a pure function of its settings and inputs. It fails by throwing.
using Stage = void (*)(JobContext& job);

}  // namespace quarry
