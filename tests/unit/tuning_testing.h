#pragma once

#include "quant/method.h"
#include "quant/stored_states.h"
#include "tests/unit/numeric_testing.h"

namespace quarry {

struct Killed {};

// Saves at every chance, and can end the work at one of them.
class TestMonitor final : public Monitor {
 public:
  void ReportProgress(double /*fraction*/, std::optional<double> /*loss*/) override {}
  void Log(std::string_view /*line*/) override {}
  void Note(std::string_view line) override { notes.emplace_back(line); }
  fs::path scratch() const override { return folder_.path(); }

  std::optional<fs::path> saved_state() const override {
    return saves > 0 ? std::optional(scratch() / "state") : std::nullopt;
  }

  void SaveStateIfDue(const std::function<void(const fs::path&)>& write) override {
    write(scratch() / "state");
    if (++saves == kill_at) throw Killed();
  }

  std::vector<std::string> notes;
  int saves = 0;
  int kill_at = 0;

 private:
  TempFolder folder_;
};

struct Method {
  const char* name;
  int64_t iterations;
};

// In parts of three samples.
inline TensorParts Store(const fs::path& stem, const at::Tensor& tensor) {
  std::vector<StoredTensor> parts;
  for (const at::Tensor& part : tensor.to(kStoredType).split(3)) {
    const fs::path path = stem.string() + std::to_string(parts.size());
    SaveTensors(path, {{"samples", part}});
    parts.push_back(OpenTensorFile(path));
  }
  return TensorParts(parts);
}

// For the model's first unit on the samples `x`, which it stores in `folder`.
inline TuningProblem Pose(const RandomModel& model, const at::Tensor& x,
                          const std::vector<int>& sets, const Grid& grid, int64_t iterations,
                          const fs::path& folder) {
  TuningProblem problem{.architecture = model.architecture,
                        .load = model.loader(),
                        .load_rows =
                            [&model](const std::string& name, int64_t first, int64_t count) {
                              return model.tensors.at(name).slice(0, first, first + count);
                            },
                        .hidden = Store(folder / "hidden", x),
                        .clean = Store(folder / "clean", x),
                        .target = Store(folder / "target", model.MakeBlock(PlainOps()).Forward(x)),
                        .iterations = iterations,
                        .batch_size = 4};
  for (const int set : sets) problem.grids[set] = grid;
  return problem;
}

}  // namespace quarry
