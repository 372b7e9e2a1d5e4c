#include "coordinator/plan/samples.h"

#include <algorithm>

#include "base/error.h"

namespace quarry {
namespace {

constexpr int64_t kSmallModelWeights = 1'000'000'000;
constexpr int64_t kMaxTokens = 1 << 28;

std::string Section(Purpose purpose) { return purpose == Purpose::kEval ? "eval" : "calibration"; }

void CheckSize(const proto::Data& data, const std::string& section, const SourceModel& model) {
  const int64_t limit = model.config().max_positions;
  if (data.tokens() < 2 || data.tokens() > limit) {
    throw InputError("{}.tokens is {}, but must be from 2 to this model's limit of {}", section,
                     data.tokens(), limit);
  }
  if (int64_t{data.samples()} * data.tokens() > kMaxTokens) {
    throw InputError("{} asks for more than {} tokens; lower its samples", section, kMaxTokens);
  }
}

std::string AddSelf(const proto::Recipe& recipe, Purpose purpose, SourceModel& model, JobSpec spec,
                    JobGraph& graph) {
  const proto::Data& data = DataFor(recipe, purpose);
  const Architecture& a = model.architecture();
  const std::optional<int64_t> first_token = model.config().first_token;
  if (!first_token) {
    throw InputError(
        "'self' begins each sample with the bos_token_id or eos_token_id of config.json, which "
        "has neither; set {}.data to a text file",
        Section(purpose));
  }
  proto::SampleTask task;
  *task.mutable_weights() = model.Weights(ModelTensors(a));
  task.set_seed(recipe.seed());
  task.set_stream(purpose == Purpose::kEval ? 1 : 0);
  task.set_samples(data.samples());
  task.set_tokens(data.tokens());
  task.set_first_token(*first_token);

  const int64_t batch = std::min<int64_t>(data.samples(), SamplingBatch(a, data.tokens()));
  // Small batches wait for memory rather than for arithmetic.
  const int64_t rounds = (data.samples() + batch - 1) / batch * data.tokens();
  spec.cost = 2.0 * static_cast<double>(model.size()) * static_cast<double>(rounds * (batch + 24));
  spec.memory_bytes = sizeof(float) * model.size() + batch * KeyValueBytes(a, data.tokens());
  return graph.Add(kSampleStage, task, spec);
}

}  // namespace

void ApplyDataDefaults(proto::Recipe& recipe, const SourceModel& model) {
  proto::Data& calibration = *recipe.mutable_calibration();
  if (!calibration.has_data()) {
    calibration.set_data(model.size() < kSmallModelWeights ? "self"
                                                           : "hf://datasets/NeelNanda/pile-10k");
  }
  if (!calibration.has_samples()) calibration.set_samples(128);
  if (!calibration.has_tokens()) {
    calibration.set_tokens(
        std::min<int64_t>(calibration.data() == "self" ? 512 : 2048, model.config().max_positions));
  }
  proto::Data& eval = *recipe.mutable_eval();
  if (!eval.has_data()) eval.set_data(calibration.data());
  if (!eval.has_samples()) eval.set_samples(32);
  if (!eval.has_tokens()) eval.set_tokens(calibration.tokens());
}

const proto::Data& DataFor(const proto::Recipe& recipe, Purpose purpose) {
  return purpose == Purpose::kEval ? recipe.eval() : recipe.calibration();
}

std::string AddSamples(const proto::Recipe& recipe, Purpose purpose, SourceModel& model,
                       const DigestMemo& digests, const std::vector<std::string>& checks,
                       JobGraph& graph) {
  const proto::Data& data = DataFor(recipe, purpose);
  const std::string section = Section(purpose);
  CheckSize(data, section, model);
  const uint64_t tokens = uint64_t{data.samples()} * data.tokens();
  JobSpec spec{.result_bytes = tokens * sizeof(int32_t)};
  if (data.data() == "self") {
    spec.label = std::format("sample {} text", section);
    spec.after = checks;
    return AddSelf(recipe, purpose, model, spec, graph);
  }

  const DataFile source = OpenData(data.data(), digests);
  graph.SetOrigin(source.file, source.revision);
  proto::CalibrateTask task;
  *task.mutable_data() = source.file;
  if (model.folder().Has("tokenizer.json"))
    *task.mutable_tokenizer() = model.File("tokenizer.json");
  task.set_vocabulary(model.architecture().vocabulary);
  task.set_samples(data.samples());
  task.set_tokens(data.tokens());
  task.set_section(section);
  if (purpose == Purpose::kEval && data.data() == recipe.calibration().data()) {
    task.set_skip(recipe.calibration().samples());
    task.set_skip_tokens(recipe.calibration().tokens());
  }
  spec.label = std::format("tokenize {} text", section);
  spec.cost = 1e10 + 2e5 * static_cast<double>(tokens);
  return graph.Add(kCalibrateStage, task, spec);
}

}  // namespace quarry
