#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "base/file.h"

namespace quarry {

// How long work reports on itself and survives its process. Call it from the work's own thread.
class Monitor {
 public:
  virtual ~Monitor() = default;

  // Cheap enough to call at every step.
  virtual void ReportProgress(double fraction, std::optional<double> loss) = 0;
  virtual void Log(std::string_view line) = 0;
  // Also keeps the line with the result, for the report.
  virtual void Note(std::string_view line) = 0;

  // A folder for working files, removed when the attempt ends.
  virtual fs::path scratch() const = 0;

  // What an earlier attempt at the same work saved last.
  virtual std::optional<fs::path> saved_state() const = 0;

  // Call wherever the work could go on from. If a save is due, has `write` fill a file, and makes
  // that durable.
  virtual void SaveStateIfDue(const std::function<void(const fs::path&)>& write) = 0;
};

}  // namespace quarry
