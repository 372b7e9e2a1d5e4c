#include "stages/formats/table/runtime.h"
#include "stages/formats/table/table_format.h"
#include "stages/source_tensors.h"
#include "stages/stages.h"

namespace quarry {

void RunJoin(JobContext& job) {
  const auto task = job.Settings<proto::JoinTask>();
  const table::TableFormat& format = table::FindTableFormat(task.keys().format());
  table::Joined joined{.keys = task.keys(), .files = ReadSideFiles(task.files())};
  for (const auto& [name, content] : joined.files) {
    if (table::IsLicence(name)) WriteFile(job.Output(name), content);
  }
  joined.config = ParseConfig(joined.files.at("config.json"));
  joined.config.architecture = ArchitectureFromJson(task.architecture());
  for (const proto::TablePart& part : task.parts()) {
    joined.parts.push_back(format.Lay(joined.config.family, joined.config.architecture, part));
  }
  format.Join(joined, job);
}

}  // namespace quarry
