#include "coordinator/plan/folders.h"

#include <algorithm>
#include <functional>
#include <set>

#include "base/error.h"
#include "coordinator/plan/outputs.h"
#include "proto/adopt.pb.h"
#include "stages/formats/format.h"

namespace quarry {
namespace {

// Its last `depth` names.
std::string Tail(const std::string& location, int depth) {
  fs::path path = location.starts_with('/') ? location : location.substr(0, location.find('@'));
  fs::path tail;
  if (!path.has_filename()) path = path.parent_path();
  for (; depth > 0 && path.has_filename(); --depth, path = path.parent_path())
    tail = tail.empty() ? path.filename() : path.filename() / tail;
  return tail;
}

// The shortest tails that tell them apart, as one folder name each.
std::vector<std::string> ShortNames(const std::vector<std::string>& locations) {
  constexpr int kDeepest = 4;
  std::vector<std::string> names;
  for (int depth = 1; depth <= kDeepest + 1; ++depth) {
    names.clear();
    for (const std::string& location : locations) {
      names.push_back(depth <= kDeepest
                          ? Tail(location, depth)
                          : std::format("{}-{}", Tail(location, 1), names.size() + 1));
      std::ranges::replace(names.back(), '/', '-');
      if (IsReservedName(names.back())) names.back().insert(0, "model-");
    }
    if (std::set(names.begin(), names.end()).size() == names.size()) break;
  }
  return names;
}

}  // namespace

std::vector<Subject> AdoptFolders(SourceModel& source, const DigestMemo& digests, JobGraph& graph,
                                  proto::Plan& plan) {
  proto::Recipe& recipe = *plan.mutable_recipe();
  if (recipe.skip_eval() || recipe.has_publish() || !recipe.outputs().empty())
    throw InputError(
        "a recipe with 'compare' only scores; remove 'outputs', 'publish' and 'eval: false'");
  if (recipe.eval().gate().has_min_draft_acceptance())
    throw InputError("other tools' drafts are not scored; remove eval.gate.min_draft_acceptance");
  const std::vector<std::string> names =
      ShortNames({recipe.compare().begin(), recipe.compare().end()});
  std::vector<Subject> subjects;
  std::set<std::string> notes;
  for (std::string& location : *recipe.mutable_compare()) {
    const fs::path path = location;
    const bool is_file = path.is_absolute() && fs::is_regular_file(path);
    const std::unique_ptr<Source> files =
        OpenModel(is_file ? path.parent_path().string() : location, digests);
    const ModelFolder folder{
        .location = location,
        .names = is_file ? std::vector{path.filename().string()} : files->Names(),
        .read_file = std::bind_front(ReadSmallFile, std::ref(*files))};
    const auto [format, found] = RecognizeFolder(folder, notes);
    const std::optional<proto::HubRevision> revision = files->revision();
    if (revision) location = revision->id() + "@" + revision->commit();

    Subject subject{
        .name = names[subjects.size()], .format = std::string(format->name()), .runs = found.runs};
    proto::AdoptTask task;
    for (const std::string& name : found.files) {
      graph.SetOrigin(*task.add_files() = files->Describe(name), revision);
      subject.bytes += files->Size(name);
    }
    task.set_format(subject.format);
    task.set_architecture(ToJson(source.architecture()));
    task.set_only_runs(found.runs && recipe.eval().tasks().empty());
    task.set_name(subject.name);
    subject.folder = graph.Add(kAdoptStage, task,
                               {.label = "take in " + subject.name,
                                .cost = CopyCost(subject.bytes),
                                .result_bytes = subject.bytes,
                                .source_bytes = subject.bytes});
    subjects.push_back(std::move(subject));
  }
  plan.mutable_notes()->Add(notes.begin(), notes.end());
  return subjects;
}

}  // namespace quarry
