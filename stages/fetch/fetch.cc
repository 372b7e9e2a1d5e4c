#include "hub/cache.h"
#include "proto/tasks.pb.h"
#include "stages/stages.h"

namespace quarry {

void RunFetch(JobContext& job) {
  const auto task = job.Settings<proto::FetchTask>();
  Fetch(task.revision(), task.file(), DigestMemo(task.home()),
        [&](double fraction) { job.ReportProgress(fraction, std::nullopt); });
}

}  // namespace quarry
