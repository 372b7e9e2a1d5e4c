#include "coordinator/plan/job_graph.h"

#include <algorithm>
#include <format>

#include "base/digest.h"
#include "base/error.h"
#include "proto/tasks.pb.h"
#include "stages/abilities.h"

namespace quarry {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr size_t kMostJobs = 250'000;
// The process around any job, with its libraries.
constexpr uint64_t kProcessBytes = 250'000'000;
// Downloading a byte takes about as long as this many operations.
constexpr double kCostPerFetchedByte = 2000;

std::string Counted(std::string_view text) { return std::format("{}:{}", text.size(), text); }

std::vector<const FieldDescriptor*> SetFields(const Message& message) {
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  return fields;
}

// By path.
using Sources = std::map<std::string, proto::SourceFile>;

void FindSources(const Message& message, Sources& sources) {
  if (const auto* file = google::protobuf::DynamicCastMessage<proto::SourceFile>(&message)) {
    sources[file->path()] = *file;
    return;
  }
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  for (const FieldDescriptor* field : SetFields(message)) {
    if (field->message_type() == nullptr || field->is_map()) continue;
    if (!field->is_repeated()) FindSources(reflection.GetMessage(message, field), sources);
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
      FindSources(reflection.GetRepeatedMessage(message, field, i), sources);
    }
  }
}

std::string Encode(const Message& message);

// `index` is -1 for a field that is not repeated.
std::string EncodeValue(const Message& message, const FieldDescriptor* field, int index) {
  const google::protobuf::Reflection& r = *message.GetReflection();
  const bool one = index < 0;
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return Encode(one ? r.GetMessage(message, field)
                        : r.GetRepeatedMessage(message, field, index));
    case FieldDescriptor::CPPTYPE_STRING:
      return one ? r.GetString(message, field) : r.GetRepeatedString(message, field, index);
    case FieldDescriptor::CPPTYPE_BOOL:
      return (one ? r.GetBool(message, field) : r.GetRepeatedBool(message, field, index)) ? "1"
                                                                                          : "0";
    case FieldDescriptor::CPPTYPE_UINT32:
      return std::to_string(one ? r.GetUInt32(message, field)
                                : r.GetRepeatedUInt32(message, field, index));
    case FieldDescriptor::CPPTYPE_UINT64:
      return std::to_string(one ? r.GetUInt64(message, field)
                                : r.GetRepeatedUInt64(message, field, index));
    case FieldDescriptor::CPPTYPE_INT64:
      return std::to_string(one ? r.GetInt64(message, field)
                                : r.GetRepeatedInt64(message, field, index));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return std::format(
          "{}", one ? r.GetDouble(message, field) : r.GetRepeatedDouble(message, field, index));
    default:
      throw std::logic_error(std::string(field->full_name()) + " has no encoding in job keys");
  }
}

std::string Encode(const Message& message) {
  std::string text;
  for (const FieldDescriptor* field : SetFields(message)) {
    if (field->options().GetExtension(proto::not_in_key)) continue;
    std::vector<std::string> values;
    if (!field->is_repeated()) values.push_back(EncodeValue(message, field, -1));
    for (int i = 0; field->is_repeated() && i < message.GetReflection()->FieldSize(message, field);
         ++i) {
      values.push_back(EncodeValue(message, field, i));
    }
    if (field->is_map()) std::ranges::sort(values);
    for (const std::string& value : values) {
      text += std::format("{}={}", field->number(), Counted(value));
    }
  }
  return text;
}

}  // namespace

std::string JobKey(const StageDescription& stage, const Message& settings,
                   const JobInputs& inputs) {
  Hasher hasher;
  hasher.Update(Counted(stage.name)).Update(Counted(std::to_string(stage.version)));
  hasher.Update(Counted(Encode(settings)));
  for (const auto& [name, key] : inputs) hasher.Update(Counted(name)).Update(Counted(key));
  return hasher.Finish();
}

void JobGraph::SetByProducts(const std::string& key, const std::vector<std::string>& by_products) {
  jobs_.at(key)->mutable_by_products()->Assign(by_products.begin(), by_products.end());
  for (const std::string& other : by_products) jobs_.at(other)->set_cost(0);
}

void JobGraph::SetOrigin(const proto::SourceFile& file,
                         const std::optional<proto::HubRevision>& revision) {
  if (revision && file.stamp().empty()) missing_[file.path()] = *revision;
}

std::string JobGraph::Add(const StageDescription& stage, const Message& settings,
                          const JobSpec& spec) {
  Sources sources;
  FindSources(settings, sources);
  JobSpec waiting = spec;
  for (const auto& [path, file] : sources) {
    if (missing_.contains(path)) waiting.after.push_back(AddFetch(file));
  }
  std::string key = Append(stage, settings, waiting, /*uncached=*/stage == kPublishStage);
  proto::Job& job = *jobs_.at(key);
  job.clear_sources();
  for (const auto& [path, file] : sources) *job.add_sources() = file;
  return key;
}

std::string JobGraph::AddFetch(const proto::SourceFile& file) {
  proto::FetchTask task;
  *task.mutable_revision() = missing_.at(file.path());
  *task.mutable_file() = file;
  task.set_home(home_);
  const double cost = kCostPerFetchedByte * static_cast<double>(file.size());
  return Append(kFetchStage, task, {.label = "fetch " + file.name(), .cost = cost},
                /*uncached=*/true);
}

std::string JobGraph::Append(const StageDescription& stage, const Message& settings,
                             const JobSpec& spec, bool uncached) {
  std::string key = JobKey(stage, settings, spec.inputs);
  if (jobs_.contains(key)) return key;
  if (jobs_.size() == kMostJobs) {
    throw InputError("the recipe comes to over {} jobs; spread its outputs over several recipes",
                     kMostJobs);
  }
  proto::Job& job = *(jobs_[key] = plan_.add_jobs());
  job.set_key(key);
  job.set_stage(stage.name);
  job.set_stage_version(stage.version);
  job.set_settings(settings.SerializeAsString());
  job.mutable_inputs()->insert(spec.inputs.begin(), spec.inputs.end());
  job.mutable_after()->Add(spec.after.begin(), spec.after.end());
  job.set_transient(spec.transient);
  job.set_uncached(uncached);
  job.set_label(spec.label);
  job.set_cost(spec.cost);
  job.set_memory_bytes(kProcessBytes + spec.memory_bytes);
  job.set_result_bytes(spec.result_bytes);
  job.set_scratch_bytes(spec.scratch_bytes);
  job.set_source_bytes(spec.source_bytes);
  job.set_suits_gpu(stage.suits_gpu);
  for (const std::string& ability : AbilitiesFor(job)) job.add_abilities(ability);
  return key;
}

}  // namespace quarry
