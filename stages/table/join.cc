#include "hub/digest_memo.h"
#include "stages/formats/table/runtime.h"
#include "stages/formats/table/table_format.h"
#include "stages/stages.h"

namespace quarry {

void RunJoin(JobContext& job) {
  const auto task = job.Settings<proto::JoinTask>();
  const table::TableFormat& format = table::FindTableFormat(task.keys().format());
  table::Joined joined{.keys = task.keys()};
  for (const proto::SourceFile& file : task.files()) {
    const std::string& content = joined.files[file.name()] = ReadFile(CheckedPath(file));
    if (table::IsLicence(file.name())) WriteFile(job.Output(file.name()), content);
  }
  joined.config = ParseConfig(joined.files.at("config.json"));
  joined.config.architecture = ArchitectureFromJson(task.architecture());
  for (const proto::TablePart& part : task.parts()) {
    joined.parts.push_back(format.Lay(joined.config.family, joined.config.architecture, part));
  }
  format.Join(joined, job);
}

}  // namespace quarry
