#include "cli/watch_view.h"

#include <nlohmann/json.hpp>

#include "cli/table.h"
#include "coordinator/watch/schedule.h"
#include "coordinator/watch/summary.h"

namespace quarry {

std::string LastNightsText(const proto::WatchList& list) {
  std::string text;
  for (const proto::WatchStatus& status : list.watches()) {
    const proto::Watch& watch = status.watch();
    text += std::format("\nWatch {}: next pass at {}\n", watch.name(),
                        Schedule(watch.schedule(), watch.time_zone()).Show(status.next_pass()));
    if (status.nights().empty()) continue;
    const proto::Night& last = *status.nights().rbegin();
    text += Headline(watch, last) + '\n' + FormatTable(NightRows(last), "  ");
  }
  return text;
}

std::string WatchListJson(const proto::WatchList& list) {
  using Json = nlohmann::ordered_json;
  Json watches = Json::array();
  for (const proto::WatchStatus& status : list.watches()) {
    const proto::Watch& watch = status.watch();
    const std::chrono::sys_seconds next(std::chrono::seconds(status.next_pass()));
    Json& entry = watches.emplace_back(Json{{"name", watch.name()},
                                            {"schedule", watch.schedule()},
                                            {"time_zone", watch.time_zone()},
                                            {"next_pass", std::format("{:%FT%TZ}", next)},
                                            {"nights", Json::array()}});
    for (const proto::Night& night : status.nights()) entry["nights"].push_back(NightJson(night));
  }
  return watches.dump(2) + '\n';
}

}  // namespace quarry
