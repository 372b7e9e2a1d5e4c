#include "coordinator/plan/samples.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "hub/dataset_layout.h"
#include "hub/dataset_pieces.h"
#include "model/sizes.h"

namespace quarry {
namespace {

constexpr int64_t kSmallModelWeights = 1'000'000'000;
constexpr int64_t kMaxTokens = 1 << 28;

std::string Name(Purpose purpose) { return purpose == Purpose::kEval ? "eval" : "calibration"; }

int64_t Tokens(const proto::Data& data) { return int64_t{data.samples()} * data.tokens(); }

bool IsSelf(const proto::DataSource& source) { return source.data() == "self"; }

std::vector<proto::DataSource> SourcesOf(const proto::Data& data) {
  std::vector<proto::DataSource> sources(data.sources().begin(), data.sources().end());
  if (sources.empty()) sources.emplace_back().set_data(data.data());
  return sources;
}

std::array<std::string, 3> Address(const proto::DataSource& source) {
  return {source.data(), source.config(), source.split()};
}

void CheckSources(const proto::Data& data, const std::string& section) {
  std::set<std::pair<std::array<std::string, 3>, std::string>> seen;
  for (const proto::DataSource& source : data.sources()) {
    if (source.has_weight() && !(std::isfinite(source.weight()) && source.weight() > 0)) {
      throw InputError("{}.data gives {} the weight {}, but it must be above 0", section,
                       source.data(), source.weight());
    }
    if (IsSelf(source) && (source.has_config() || source.has_split() || source.has_column()))
      throw InputError("{}.data: 'self' takes no 'config', 'split' or 'column'", section);
    if (!seen.emplace(Address(source), source.column()).second) {
      throw InputError("{}.data lists {} twice; list it once, with a greater weight", section,
                       source.data());
    }
  }
}

// By content, so that a copy or a link counts as the same.
std::vector<std::string> Digests(const proto::CalibrateTask& task) {
  std::vector<std::string> digests = {task.data().digest()};
  for (const proto::SourceFile& file : task.more_data()) digests.push_back(file.digest());
  return digests;
}

// A job's key should change with the chat template only if its tokens can. What is on the Hub or
// compressed cannot be looked into here.
bool MayHaveChats(const proto::SourceFile& file, const std::string& column) {
  const DataKind kind = KindOfData(file.name());
  if (kind.format < DataKind::kJson) return false;
  if (IsReadInPieces(file) || kind.compression != DataKind::kNone || !column.empty()) return true;
  // Parquet names its columns at its end.
  const uint64_t count = std::min<uint64_t>(file.size(), 1 << 20);
  const bool is_parquet = kind.format == DataKind::kParquet;
  const std::string bytes =
      File::Open(file.path()).ReadString(is_parquet ? file.size() - count : 0, count);
  return std::ranges::any_of(kChatColumns, [&](const std::string& name) {
    return bytes.contains(is_parquet ? name : '"' + name + '"');
  });
}

}  // namespace

SamplePlanner::SamplePlanner(proto::Recipe& recipe, SourceModel& model, const DigestMemo& digests,
                             JobGraph& graph)
    : recipe_(recipe), model_(model), digests_(digests), graph_(graph) {
  proto::Data& calibration = *recipe.mutable_calibration();
  if (!calibration.has_data() && calibration.sources().empty()) {
    calibration.set_data(model.size() < kSmallModelWeights ? "self"
                                                           : "hf://datasets/NeelNanda/pile-10k");
  }
  if (!calibration.has_samples()) calibration.set_samples(128);
  if (!calibration.has_tokens()) {
    const bool has_self = std::ranges::any_of(SourcesOf(calibration), IsSelf);
    calibration.set_tokens(std::min<int64_t>(has_self ? 512 : 2048, model.config().max_positions));
  }
  proto::Data& eval = *recipe.mutable_eval();
  if (!eval.has_data() && eval.sources().empty()) {
    if (calibration.has_data()) eval.set_data(calibration.data());
    *eval.mutable_sources() = calibration.sources();
  }
  if (!eval.has_samples()) eval.set_samples(32);
  if (!eval.has_tokens()) eval.set_tokens(calibration.tokens());
  for (const Purpose purpose : {Purpose::kCalibration, Purpose::kEval}) {
    CheckSize(purpose);
    CheckSources(Section(purpose), Name(purpose));
  }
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

// In proportion to the weights. What rounding down leaves goes to the largest remainders.
std::vector<SamplePlanner::Share> SamplePlanner::Shares(Purpose purpose) const {
  const std::vector<proto::DataSource> sources = SourcesOf(Section(purpose));
  const auto weight = [](const proto::DataSource& source) -> long double {
    return source.has_weight() ? source.weight() : 1;
  };
  long double total = 0;
  for (const proto::DataSource& source : sources) total += weight(source);
  uint32_t left = Section(purpose).samples();
  std::vector<Share> shares;
  std::vector<long double> remainders;
  for (const proto::DataSource& source : sources) {
    const long double exact = Section(purpose).samples() * weight(source) / total;
    shares.push_back({source, static_cast<uint32_t>(exact)});
    remainders.push_back(exact - shares.back().samples);
    left -= shares.back().samples;
  }
  for (; left > 0; --left) {
    const auto largest = std::ranges::max_element(remainders);
    ++shares[largest - remainders.begin()].samples;
    --*largest;
  }
  return shares;
}

void SamplePlanner::AddToChecks(Purpose purpose, std::vector<std::string>& checks) {
  const std::vector<std::string> earlier = checks;
  for (const Share& share : Shares(purpose)) {
    if (!IsSelf(share.source) && share.samples > 0)
      checks.push_back(AddText(purpose, share, earlier));
  }
}

Parts SamplePlanner::Add(Purpose purpose, const std::vector<std::string>& checks) {
  Parts parts;
  for (const Share& share : Shares(purpose)) {
    // Eval often has few samples, and sources that were weighed for calibration.
    if (share.samples == 0 && purpose == Purpose::kEval) continue;
    if (share.samples == 0) {
      throw InputError(
          "{} gets none of the {} calibration samples; raise its weight or calibration.samples",
          share.source.data(), Section(purpose).samples());
    }
    const Parts own = IsSelf(share.source) ? AddSelf(purpose, share.samples, checks)
                                           : Parts{AddText(purpose, share, checks)};
    parts.insert(parts.end(), own.begin(), own.end());
  }
  return parts;
}

Parts SamplePlanner::AddSelf(Purpose purpose, uint32_t samples,
                             const std::vector<std::string>& checks) {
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
  const std::vector<SampleRange> ranges = CutSamples(samples, SamplingBatch(a, data.tokens()));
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

const Dataset& SamplePlanner::Open(const proto::DataSource& source) {
  std::array<std::string, 3> address = Address(source);
  if (const auto found = datasets_.find(address); found != datasets_.end()) return found->second;
  const Dataset& dataset = datasets_[address] = OpenDataset(source, digests_);
  for (proto::Data* section : {recipe_.mutable_calibration(), recipe_.mutable_eval()}) {
    if (Address(SourcesOf(*section).front()) == address && section->has_data())
      section->set_data(dataset.pinned_name);
    for (proto::DataSource& own : *section->mutable_sources()) {
      if (Address(own) == address) own.set_data(dataset.pinned_name);
    }
  }
  address.front() = dataset.pinned_name;
  return datasets_.try_emplace(address, dataset).first->second;
}

proto::CalibrateTask SamplePlanner::TextTask(Purpose purpose, const Share& share) {
  const std::vector<proto::SourceFile>& files = Open(share.source).files;
  proto::CalibrateTask task;
  *task.mutable_data() = files.front();
  task.mutable_more_data()->Assign(files.begin() + 1, files.end());
  task.set_column(share.source.column());
  if (model_.folder().Has("tokenizer.json"))
    *task.mutable_tokenizer() = model_.File("tokenizer.json");
  task.set_expects_no_chats(!MayHaveChats(files.front(), task.column()));
  for (const char* name : {"chat_template.jinja", "chat_template.json", "special_tokens_map.json",
                           "tokenizer_config.json"}) {
    if (!task.expects_no_chats() && model_.folder().Has(name))
      *task.add_chat_files() = model_.File(name);
  }
  task.set_vocabulary(model_.architecture().vocabulary);
  task.set_samples(share.samples);
  task.set_tokens(Section(purpose).tokens());
  task.set_section(Name(purpose));
  return task;
}

void SamplePlanner::HoldOut(proto::CalibrateTask& task) {
  const std::vector<std::string> own = Digests(task);
  const std::set<std::string> read(own.begin(), own.end());
  for (const Share& share : Shares(Purpose::kCalibration)) {
    // What neither section has opened is not read.
    if (share.samples == 0 || !datasets_.contains(Address(share.source))) continue;
    proto::CalibrateTask other = TextTask(Purpose::kCalibration, share);
    const std::vector<std::string> digests = Digests(other);
    if (digests == own && other.column() == task.column()) {
      task.set_skip(std::max(task.skip(), other.samples()));
      task.set_skip_tokens(other.tokens());
    } else if (std::ranges::any_of(digests, [&](const auto& one) { return read.contains(one); })) {
      *task.add_held_out() = std::move(other);
    }
  }
}

std::string SamplePlanner::AddText(Purpose purpose, const Share& share,
                                   const std::vector<std::string>& checks) {
  proto::CalibrateTask task = TextTask(purpose, share);
  if (purpose == Purpose::kEval) HoldOut(task);
  const proto::SourceFile& file = task.data();
  const DataKind kind = KindOfData(file.name());
  if (!task.column().empty() && kind.format < DataKind::kJson)
    throw InputError("{} is plain text, and has no columns; remove 'column'", file.name());
  const uint64_t tokens = uint64_t{task.samples()} * task.tokens();
  if (kind.format != DataKind::kParquet && kind.compression == DataKind::kNone &&
      task.more_data().empty() && file.size() < tokens / 2) {
    throw InputError(
        "too little {0} text: {1} has {2} bytes, but {3} samples of {4} need {5} tokens; give more "
        "text, or lower {0}.samples or {0}.tokens",
        Name(purpose), file.name(), file.size(), task.samples(), task.tokens(), tokens);
  }
  const std::string origin = Section(purpose).sources_size() > 1 ? " from " + file.name() : "";
  return graph_.Add(kCalibrateStage, task,
                    {.label = std::format("tokenize {} text{}", Name(purpose), origin),
                     .after = checks,
                     .cost = 1e10 + 2e5 * static_cast<double>(tokens),
                     .result_bytes = tokens * sizeof(int32_t)});
}

}  // namespace quarry
