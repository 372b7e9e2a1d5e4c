#include "quant/method.h"

#include "quant/descent.h"
#include "quant/method_description.h"
#include "quant/rounding.h"
#include "quant/solve/sweep.h"

namespace quarry {
namespace {

QuantizedSets RoundToNearest(const TuningProblem& problem) {
  const std::vector<LayerSet> sets = LayerSets(problem.architecture, problem.block);
  QuantizedSets result;
  for (const auto& [set, grid] : problem.grids) {
    result[set] = Rounding(LoadMatrix(sets[set], problem.load), grid).Encode();
  }
  return result;
}

// One of the phases of some work: it spans part of the progress, and may not own the saved state.
class Phase final : public Monitor {
 public:
  Phase(Monitor& whole, double from, double to, bool resumes)
      : whole_(whole), from_(from), to_(to), resumes_(resumes) {}

  void ReportProgress(double fraction, std::optional<double> loss) override {
    whole_.ReportProgress(std::lerp(from_, to_, fraction), loss);
  }
  void Log(std::string_view line) override { whole_.Log(line); }
  fs::path scratch() const override { return whole_.scratch(); }
  std::optional<fs::path> saved_state() const override {
    return resumes_ ? whole_.saved_state() : std::nullopt;
  }
  void SaveStateIfDue(const std::function<void(const fs::path&)>& write) override {
    whole_.SaveStateIfDue(write);
  }

 private:
  Monitor& whole_;
  double from_;
  double to_;
  bool resumes_;
};

QuantizedSets RefitAndRefine(const TuningProblem& problem, Monitor& monitor) {
  const auto cost = [&](int64_t iterations) {
    return EstimateTuning(FindMethod("refit"), problem.architecture, problem.hidden.shape()[0],
                          problem.hidden.shape()[1], iterations, problem.batch_size)
        .cost;
  };
  const double share = cost(0) / cost(problem.iterations);
  const std::optional<fs::path> saved = monitor.saved_state();
  const TensorIndex state = saved ? ReadSafetensorsIndex(*saved) : TensorIndex();
  const bool refining = state.contains(kStepTensor);
  Phase first(monitor, 0, share, /*resumes=*/true);
  Phase second(monitor, share, 1, refining);
  return Refine(problem, refining ? LoadSets(state) : Refit(problem, first), second);
}

}  // namespace

QuantizedSets Quantize(std::string_view method, const TuningProblem& problem, Monitor& monitor) {
  if (method == "autoround") return SignRound(problem, monitor);
  if (method == "gptq") return Gptq(problem, monitor);
  if (method == "refit") {
    return problem.iterations > 0 ? RefitAndRefine(problem, monitor) : Refit(problem, monitor);
  }
  TORCH_CHECK(method == "rtn", "this build has no method ", method);
  return RoundToNearest(problem);
}

}  // namespace quarry
