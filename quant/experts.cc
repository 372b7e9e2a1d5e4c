#include "quant/experts.h"

#include <format>

#include "base/text.h"
#include "model/cpu/parallel.h"
#include "model/device.h"
#include "model/mixture.h"
#include "model/sizes.h"
#include "quant/by_rows.h"
#include "quant/method.h"
#include "quant/method_description.h"
#include "quant/phase.h"
#include "quant/samples.h"

namespace quarry {
namespace {

constexpr size_t kSideBySide = 48;

bool AreFew(const TuningProblem& problem, const std::vector<int64_t>& tokens) {
  return 8 * std::ssize(tokens) < problem.architecture.width;
}

// Without its data.
TuningProblem ExpertProblem(const TuningProblem& whole, int64_t expert) {
  TuningProblem problem = whole;
  problem.unit = {whole.unit.block, Unit::kExpert, expert};
  problem.grids.clear();
  for (const int set : {0, 1}) {
    const auto grid = whole.grids.find(static_cast<int>(2 * expert) + set);
    if (grid != whole.grids.end()) problem.grids[set] = grid->second;
  }
  return problem;
}

// Deals the expert's tokens into as many samples as there were, so that a batch is the same share
// of them. The last samples are filled up from the start.
void TakeTokens(const std::vector<int64_t>& tokens, bool with_target, const fs::path& folder,
                TuningProblem& problem) {
  const TensorParts all = problem.hidden.Flatten();
  const int64_t samples = std::min(problem.hidden.shape()[0], std::ssize(tokens));
  const int64_t length = CeilDiv(std::ssize(tokens), samples);
  const std::vector<int64_t> shape = {samples, length, problem.architecture.width};
  const SampleWriter hidden(problem.ops(), folder / "hidden", shape);
  const SampleWriter target(problem.ops(), folder / "target", shape);
  std::optional<Block> source;
  if (with_target) source = problem.MakeBlock();
  ForEachSlice(problem.ops(), AllSamples(samples), length, [&](std::span<const int64_t> slice) {
    std::vector<int64_t> rows(slice.size() * length);
    for (size_t i = 0; i < rows.size(); ++i) {
      rows[i] = tokens[(slice.front() * length + i) % tokens.size()];
    }
    const at::Tensor x = all.Gather(rows).unflatten(0, {-1, length});
    hidden.Write(slice.front(), x);
    if (source) target.Write(slice.front(), source->Forward(x));
  });
  problem.hidden = problem.clean = hidden.samples();
  problem.target = target.samples();
  problem.batch_size = std::min(problem.batch_size, samples);
}

QuantizedLayers TuneExpert(std::string_view method, TuningProblem problem,
                           const std::vector<int64_t>& tokens, Monitor& monitor) {
  if (tokens.empty()) return RoundToNearest(problem, monitor);
  if (AreFew(problem, tokens)) {
    method = "refit";
    problem.iterations = 0;
  }
  const TempFolder folder(monitor.scratch());
  TakeTokens(tokens, FindMethod(method).reads_target, folder.path(), problem);
  return ToLayers(TuneBlock(method, problem, monitor),
                  LayerSets(problem.architecture, problem.unit));
}

void NoteFew(const TuningProblem& problem, const ExpertTokens& taken, Monitor& monitor) {
  std::vector<std::string> few;
  for (const auto& [expert, tokens] : taken) {
    if (!AreFew(problem, tokens)) continue;
    few.push_back(std::format(
        "{} ({})", ExpertName(problem.architecture, problem.unit.block, expert), tokens.size()));
  }
  if (few.empty()) return;
  monitor.Note("these experts saw few tokens, so their rounding rests mostly on their weights: " +
               Join(few));
}

}  // namespace

ExpertTokens RouteTokens(const TuningProblem& problem) {
  const Mixture mixture(problem.architecture, problem.unit.block, problem.load, problem.ops(),
                        problem.product_type);
  ExpertTokens taken;
  for (const auto& [set, grid] : problem.grids) taken[set / 2] = {};
  const int64_t tokens = problem.hidden.shape()[1];
  const TensorParts hidden = Streamed(problem.hidden, problem.ops());
  ForEachSlice(problem.ops(), AllSamples(problem.hidden.shape()[0]), tokens,
               [&](std::span<const int64_t> slice) {
                 const Routing routing = mixture.Route(hidden.Gather(slice));
                 for (auto& [expert, own] : taken) {
                   const at::Tensor rows = routing.rows[expert].cpu().add(slice.front() * tokens);
                   own.insert(own.end(), rows.const_data_ptr<int64_t>(),
                              rows.const_data_ptr<int64_t>() + rows.numel());
                 }
               });
  return taken;
}

QuantizedLayers TuneExperts(std::string_view method, TuningProblem problem, Monitor& monitor) {
  problem.hidden = Held(problem.hidden, problem.ops());
  const ExpertTokens taken = RouteTokens(problem);
  NoteFew(problem, taken, monitor);
  // An expert that has a job to itself is large, and saves its own states. Otherwise a state is the
  // experts that are done.
  const bool alone = taken.size() == 1;
  QuantizedLayers layers;
  if (const auto saved = monitor.saved_state(); saved && !alone) {
    const TensorIndex index = ReadSafetensorsIndex(*saved);
    for (const std::string& name : QuantizedNames(index)) {
      layers[name] = ReadQuantizedLayer(index, name);
    }
  }
  std::vector<int64_t> left;
  for (const auto& [expert, tokens] : taken) {
    const TuningProblem own = ExpertProblem(problem, expert);
    const int first_set = own.grids.begin()->first;
    if (!layers.contains(LayerSets(own.architecture, own.unit)[first_set].layers[0].name))
      left.push_back(expert);
  }
  // One expert is far too little to keep a device busy.
  const size_t wave = problem.ops().on_device() && !IsFrugal() ? kSideBySide : 1;
  for (std::span<const int64_t> rest = left; !rest.empty();) {
    const auto progress = [&] {
      return 1 - static_cast<double>(rest.size()) / static_cast<double>(taken.size());
    };
    const double from = progress();
    const std::span<const int64_t> experts = rest.first(std::min(wave, rest.size()));
    rest = rest.subspan(experts.size());
    Phase phase(monitor, from, progress(),
                {.resumes = alone, .saves = alone, .reports = experts.size() == 1});
    std::vector<QuantizedLayers> results(experts.size());
    const auto tune = [&](int64_t i) {
      results[i] =
          TuneExpert(method, ExpertProblem(problem, experts[i]), taken.at(experts[i]), phase);
    };
    experts.size() == 1 ? tune(0)
                        : ParallelOnDevice(problem.ops().device(), std::ssize(experts), tune);
    for (QuantizedLayers& result : results) layers.merge(result);
    if (alone) break;
    monitor.ReportProgress(progress(), std::nullopt);
    monitor.SaveStateIfDue([&](const fs::path& path) { WriteQuantizedLayers(path, layers); });
  }
  return layers;
}

}  // namespace quarry
