#include "coordinator/collect.h"

#include "recipe/recipe.h"

namespace quarry {

proto::CollectReply Collect(const proto::CollectRequest& request, Desk& desk, const Store& store,
                            Uploads& uploads) {
  constexpr double kWeek = 7 * 86400;
  const std::vector<proto::Blob> old = store.ListOlder(request.grace_seconds());
  uint64_t freed = 0;
  proto::CollectReply reply;
  std::set<std::string> used;
  desk.Call([&](Scheduler& scheduler) {
    freed = scheduler.Discard(old);
    if (request.has_keep_bytes()) freed += scheduler.Evict(request.keep_bytes());
    reply.set_kept_bytes(scheduler.Count().store_bytes);
    for (const std::string& id : scheduler.RunIds()) {
      if (scheduler.GetRun(id).status().state() != proto::RunStatus::RUNNING) continue;
      proto::Recipe recipe = scheduler.GetRun(id).recipe();
      for (const std::string* path : LocalPaths(recipe)) used.insert(*path);
    }
  });
  reply.set_freed_bytes(
      freed + uploads.Collect(used, request.has_keep_bytes() ? request.grace_seconds() : kWeek));
  return reply;
}

}  // namespace quarry
