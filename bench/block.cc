// block MODEL TOKENS OUT DEVICE METHOD ITERATIONS [profile]: Quarry's side of bench/gpu.py. It does
// the work of a run's jobs on a model of one block: the source's forward pass, the tuning, and the
// quantized forward pass. Inputs come from files and outputs go to the host, but the time that it
// takes to store those is given apart. OUT gets the dequantized weights, unless it is "-".

#include <format>
#include <iostream>

#include "base/clock.h"
#include "base/threads.h"
#include "bench/kernel_profile.h"
#include "model/checkpoint.h"
#include "model/cpu/parallel.h"
#include "model/device.h"
#include "model/mixture.h"
#include "model/sizes.h"
#include "quant/check.h"
#include "quant/method.h"
#include "quant/method_description.h"
#include "quant/stored_states.h"

namespace quarry {
namespace {

Checkpoint Open(const fs::path& path) {
  ModelFolder folder{path,
                     {},
                     [=](const std::string& name) { return ReadFile(path / name); },
                     [=](const std::string& name) { return ReadSafetensorsIndex(path / name); }};
  for (const auto& entry : fs::directory_iterator(path))
    folder.names.push_back(entry.path().filename());
  std::ranges::sort(folder.names);
  return OpenCheckpoint(folder);
}

class Benchmark final : public Monitor {
 public:
  Benchmark(const fs::path& model, const Backend& backend, const std::string& method,
            int64_t iterations)
      : model_(Open(model)),
        a_(model_.config.architecture),
        backend_(backend),
        method_(FindMethod(method).name),
        iterations_(iterations) {}

  // Gives the figures, as JSON.
  std::string Run(const at::Tensor& tokens) {
    const at::Tensor embedding = LoadTensor(model_.tensors.at(a_.embedding()));
    shape_ = {tokens.size(0), tokens.size(1), a_.width};
    const TensorFile embedded = NewFile();
    embedded.WriteRows(0, embedding.index_select(0, tokens.flatten()));
    // Under another name, as for a block in the middle of a chain.
    fs::create_hard_link(embedded.stored().path, scratch() / "clean");
    TensorParts hidden({embedded.stored()});
    TensorParts clean({OpenTensorFile(scratch() / "clean")});

    ResetPeakMemory(backend_.ops().device());
    const double start = NowSeconds();
    const auto lap = [&](const char* what) {
      Log(std::format("{:.2f} s: {}", NowSeconds() - start - storing_, what));
    };
    for (const Unit& unit : MainUnits(a_)) {
      TuningProblem problem = Pose(unit);
      problem.hidden = hidden;
      problem.clean = clean;
      clean = problem.target = Forward(problem, problem.clean);
      lap("source's output");
      const TensorFile output = NewFile();
      if (unit.span != Unit::kExperts)
        problem.pass_on = std::bind_front(&Benchmark::Store, this, std::cref(output));
      unit.span == Unit::kExperts ? TuneExperts(problem)
                                  : layers_.merge(Quantize(method_, problem, *this));
      lap("tuned");
      hidden = problem.pass_on ? TensorParts({output.stored()}) : Forward(problem, problem.hidden);
    }
    return std::format(
        R"({{"seconds": {}, "step_seconds": {}, "peak_bytes": {}, "storing_seconds": {}}})",
        NowSeconds() - start - storing_, step_seconds_, PeakMemory(backend_.ops().device()),
        storing_);
  }

  void Save(const fs::path& path) const {
    std::map<std::string, at::Tensor> weights;
    for (const auto& [name, layer] : layers_)
      weights[name + ".weight"] = DequantizeRows(layer, 0, layer.outputs).to(at::kBFloat16);
    SaveTensors(path, weights);
  }

  // The first and last few steps are left out, as losses arrive late.
  void ReportProgress(double /*fraction*/, std::optional<double> loss) override {
    constexpr int64_t kMargin = 4;
    if (!loss || tuning_experts_ || iterations_ <= 2 * kMargin) return;
    const int64_t step = losses_++ % iterations_;
    if (step == kMargin) began_ = NowSeconds();
    if (step == iterations_ - kMargin)
      step_seconds_ += (NowSeconds() - began_) / static_cast<double>(step - kMargin);
  }
  void Log(std::string_view line) override { std::cerr << line << '\n'; }
  void Note(std::string_view line) override { Log(line); }
  fs::path scratch() const override { return folder_.path(); }
  std::optional<fs::path> saved_state() const override { return std::nullopt; }
  void SaveStateIfDue(const std::function<void(const fs::path&)>& /*write*/) override {}

 private:
  TensorFile NewFile() {
    return {scratch() / std::to_string(files_++), "hidden", kStoredType, shape_};
  }

  void Store(const TensorFile& file, int64_t first, const at::Tensor& values) {
    const at::Tensor arrived = ToHost(values.to(kStoredType));
    const double start = NowSeconds();
    file.WriteRows(first, arrived);
    storing_ += NowSeconds() - start;
  }

  TuningProblem Pose(const Unit& unit) const {
    TuningProblem problem{
        .architecture = a_,
        .unit = unit,
        .load =
            [this](const std::string& name) {
              const auto found = layers_.find(name.substr(0, name.rfind('.')));
              return found == layers_.end()
                         ? LoadTensor(model_.tensors.at(name))
                         : DequantizeRows(found->second, 0, found->second.outputs);
            },
        .load_rows = [this](
                         const std::string& name, int64_t first,
                         int64_t count) { return LoadRows(model_.tensors.at(name), first, count); },
        .backend = &backend_,
        .product_type = backend_.product_type(),
        .iterations = iterations_,
        .batch_size = std::min<int64_t>(8, shape_[0])};
    for (int set = 0; set < std::ssize(LayerSets(a_, unit)); ++set)
      problem.grids[set] = {4, 128, true};
    return problem;
  }

  // In the jobs that a plan would have. All of their time counts as steps.
  void TuneExperts(const TuningProblem& all) {
    tuning_experts_ = true;
    const double start = NowSeconds();
    const int64_t jobs = ExpertJobs(a_, 0);
    for (int64_t job = 0; job <= jobs; ++job) {
      TuningProblem own = all;
      std::erase_if(own.grids, [&](const auto& set) {
        return set.first / 2 * jobs / a_.experts.count != job;
      });
      if (!own.grids.empty()) layers_.merge(Quantize(method_, own, *this));
    }
    if (iterations_ > 0) step_seconds_ += (NowSeconds() - start) / static_cast<double>(iterations_);
  }

  TensorParts Forward(const TuningProblem& problem, const TensorParts& input) {
    std::optional<Mixture> mixture;
    std::optional<Block> block;
    if (problem.unit.span == Unit::kExperts) {
      mixture.emplace(a_, 0, problem.load, problem.ops(), problem.product_type);
    } else {
      block = problem.MakeBlock();
    }
    const TensorFile output = NewFile();
    const int64_t slice = ForwardSamples(problem.unit, shape_[1], problem.ops().on_device());
    for (int64_t first = 0; first < shape_[0]; first += slice) {
      const at::Tensor x = Streamed(input, problem.ops()).Load(first, slice);
      if (block) Store(output, first, block->Forward(x));
      if (mixture) Store(output, first, mixture->Forward(x));
    }
    return TensorParts({output.stored()});
  }

  Checkpoint model_;
  const Architecture& a_;
  const Backend& backend_;
  std::string_view method_;
  int64_t iterations_;
  TempFolder folder_;
  std::vector<int64_t> shape_;
  int files_ = 0;
  QuantizedLayers layers_;
  double storing_ = 0;
  int64_t losses_ = 0;
  bool tuning_experts_ = false;
  double began_ = 0;
  double step_seconds_ = 0;
};

void Main(const std::vector<std::string>& words) {
  SetUpCpu(Cores());
  const std::unique_ptr<Backend> backend = OpenBackend(words.at(3));
  CheckBackend(*backend);
  const at::Tensor tokens = LoadTensor(OpenTensorFile(words[1]));
  const int64_t iterations = std::stoll(words.at(5));
  // Like the peer, it is timed as any block but a process's first: with its libraries loaded.
  Benchmark(words[0], *backend, words[4], std::min<int64_t>(iterations, 1))
      .Run(tokens.slice(0, 0, 8));
  Benchmark benchmark(words[0], *backend, words[4], iterations);
  const auto run = [&] { std::cout << benchmark.Run(tokens) << '\n'; };
  words.size() > 6 ? ProfileKernels(run) : run();
  if (words[2] != "-") benchmark.Save(words[2]);
}

}  // namespace
}  // namespace quarry

int main(int argc, char** argv) {
  try {
    quarry::Main({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "block: " << error.what() << '\n';
    return 1;
  }
}
