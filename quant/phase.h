#pragma once

#include <cmath>

#include "base/monitor.h"

namespace quarry {

// One of the phases of some work. It spans part of the progress, and may not own the saved state.
class Phase final : public Monitor {
 public:
  struct Rights {
    bool resumes = false;
    bool saves = false;
    bool speaks = false;
    // Without any right, it may be used from any thread.
    bool reports = true;
  };

  Phase(Monitor& whole, double from, double to, const Rights& rights)
      : whole_(whole), from_(from), to_(to), rights_(rights) {}

  void ReportProgress(double fraction, std::optional<double> loss) override {
    if (rights_.reports) whole_.ReportProgress(std::lerp(from_, to_, fraction), loss);
  }
  void Log(std::string_view line) override {
    if (rights_.speaks) whole_.Log(line);
  }
  void Note(std::string_view line) override {
    if (rights_.speaks) whole_.Note(line);
  }
  fs::path scratch() const override { return whole_.scratch(); }
  std::optional<fs::path> saved_state() const override {
    return rights_.resumes ? whole_.saved_state() : std::nullopt;
  }
  void SaveStateIfDue(const std::function<void(const fs::path&)>& write) override {
    if (rights_.saves) whole_.SaveStateIfDue(write);
  }

 private:
  Monitor& whole_;
  double from_;
  double to_;
  Rights rights_;
};

}  // namespace quarry
