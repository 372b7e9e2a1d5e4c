#include "coordinator/plan/samples.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "model/sizes.h"
#include "proto/calibrate.pb.h"

namespace quarry {
namespace {

constexpr int64_t kSmallModelWeights = 1'000'000'000;
constexpr int64_t kMaxTokens = 1 << 28;

std::string Name(Purpose purpose) { return purpose == Purpose::kEval ? "eval" : "calibration"; }

int64_t Tokens(const proto::Data& data) { return int64_t{data.samples()} * data.tokens(); }

}  // namespace

SamplePlanner::SamplePlanner(proto::Recipe& recipe, SourceModel& model, const DigestMemo& digests,
                             JobGraph& graph)
    : recipe_(recipe), model_(model), digests_(digests), graph_(graph) {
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
  CheckSize(Purpose::kCalibration);
  CheckSize(Purpose::kEval);
}

const proto::Data& SamplePlanner::Section(Purpose purpose) const {
  return purpose == Purpose::kEval ? recipe_.eval() : recipe_.calibration();
}

void SamplePlanner::CheckSize(Purpose purpose) const {
  const proto::Data& data = Section(purpose);
  const int64_t limit = model_.config().max_positions;
  if (data.tokens() < 2 || data.tokens() > limit) {
    throw InputError("{}.tokens is {}, but must be from 2 to this model's limit of {}",
                     Name(purpose), data.tokens(), limit);
  }
  if (Tokens(data) > kMaxTokens) {
    throw InputError("{} asks for more than {} tokens; lower its samples", Name(purpose),
                     kMaxTokens);
  }
}

Parts SamplePlanner::Add(Purpose purpose, const std::vector<std::string>& checks) {
  return Section(purpose).data() == "self" ? AddSelf(purpose, checks)
                                           : Parts{AddText(purpose, checks)};
}

Parts SamplePlanner::AddSelf(Purpose purpose, const std::vector<std::string>& checks) {
  const proto::Data& data = Section(purpose);
  const Architecture& a = model_.architecture();
  const std::optional<int64_t> first_token = model_.config().first_token;
  if (!first_token) {
    throw InputError(
        "'self' begins each sample with the bos_token_id or eos_token_id of config.json, which "
        "has neither; set {}.data to a text file",
        Name(purpose));
  }
  proto::SampleTask task;
  *task.mutable_weights() = model_.Weights(ModelTensors(a));
  task.set_seed(recipe_.seed());
  task.set_stream(purpose == Purpose::kEval ? 1 : 0);
  task.set_tokens(data.tokens());
  task.set_first_token(*first_token);

  const int64_t weights = model_.size();
  Parts parts;
  const std::vector<SampleRange> ranges =
      CutSamples(data.samples(), SamplingBatch(a, data.tokens()));
  for (const auto [first, count] : ranges) {
    task.set_first_sample(first);
    task.set_samples(count);
    const int64_t batch = std::min(count, SamplingBatch(a, data.tokens()));
    const int64_t rounds = (count + batch - 1) / batch * data.tokens();
    parts.push_back(graph_.Add(
        kSampleStage, task,
        {.label = PartLabel("sample " + Name(purpose) + " text", parts.size(), ranges.size()),
         .after = checks,
         // Small batches wait for memory rather than for arithmetic.
         .cost = 2.0 * static_cast<double>(weights) * static_cast<double>(rounds * (batch + 24)),
         .memory_bytes = sizeof(float) * weights + batch * SamplingBytes(a, data.tokens()),
         .result_bytes = count * data.tokens() * sizeof(int32_t)}));
  }
  return parts;
}

const proto::SourceFile& SamplePlanner::Open(Purpose purpose) {
  const std::string data(Section(purpose).data());
  if (const auto found = files_.find(data); found != files_.end()) return found->second;
  const DataFile source = OpenData(data, digests_);
  graph_.SetOrigin(source.file, source.revision);
  for (proto::Data* section : {recipe_.mutable_calibration(), recipe_.mutable_eval()}) {
    if (section->data() == data) section->set_data(source.pinned_name);
  }
  return files_[source.pinned_name] = source.file;
}

std::string SamplePlanner::AddText(Purpose purpose, const std::vector<std::string>& checks) {
  const proto::Data& data = Section(purpose);
  proto::CalibrateTask task;
  const proto::SourceFile& file = *task.mutable_data() = Open(purpose);
  if (model_.folder().Has("tokenizer.json"))
    *task.mutable_tokenizer() = model_.File("tokenizer.json");
  task.set_vocabulary(model_.architecture().vocabulary);
  task.set_samples(data.samples());
  task.set_tokens(data.tokens());
  task.set_section(Name(purpose));
  // By content, so that a copy or a link of the calibration text is held out too.
  const auto calibration = files_.find(recipe_.calibration().data());
  if (purpose == Purpose::kEval && calibration != files_.end() &&
      calibration->second.digest() == file.digest()) {
    task.set_skip(recipe_.calibration().samples());
    task.set_skip_tokens(recipe_.calibration().tokens());
  }
  if (!Lower(file.name()).ends_with(".parquet") &&
      static_cast<int64_t>(file.size()) < Tokens(data) / 2) {
    throw InputError(
        "too little {0} text: {1} has {2} bytes, but {3} samples of {4} need {5} tokens; give more "
        "text, or lower {0}.samples or {0}.tokens",
        Name(purpose), file.name(), file.size(), data.samples(), data.tokens(), Tokens(data));
  }
  return graph_.Add(kCalibrateStage, task,
                    {.label = std::format("tokenize {} text", Name(purpose)),
                     .after = checks,
                     .cost = 1e10 + 2e5 * static_cast<double>(Tokens(data)),
                     .result_bytes = Tokens(data) * sizeof(int32_t)});
}

}  // namespace quarry
