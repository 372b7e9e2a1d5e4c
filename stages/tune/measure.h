#pragma once

#include <vector>

#include "quant/problem.h"
#include "stages/stage.h"

namespace quarry {

// Passes all on to a job, and keeps the loss of each step.
class LossRecorder final : public Monitor {
 public:
  explicit LossRecorder(Monitor& job) : job_(job) {}

  void ReportProgress(double fraction, std::optional<double> loss) override {
    if (loss) losses_.push_back(*loss);
    job_.ReportProgress(fraction, loss);
  }
  void Log(std::string_view line) override { job_.Log(line); }
  void Note(std::string_view line) override { job_.Note(line); }
  fs::path scratch() const override { return job_.scratch(); }
  std::optional<fs::path> saved_state() const override { return job_.saved_state(); }
  void SaveStateIfDue(const std::function<void(const fs::path&)>& write) override {
    job_.SaveStateIfDue(write);
  }

  const std::vector<double>& losses() const { return losses_; }

 private:
  Monitor& job_;
  std::vector<double> losses_;
};

// Sets the metrics that the pages draw, from samples so small that they cost next to nothing:
//   weight_error/LAYER   |quantized - source| / |source|, over a few rows. Experts count as one, *
//   block_error          the same for each token that leaves a block, if the method read any
//   loss/STEP            the mean loss of the steps up to this one, since the last such metric
void Measure(const TuningProblem& problem, const QuantizedLayers& layers,
             const std::vector<double>& losses, JobContext& job);

}  // namespace quarry
