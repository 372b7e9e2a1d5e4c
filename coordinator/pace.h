#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>

namespace quarry {

// Learns how long the planner's costs take on the workers at hand, stage by stage.
class Pace {
 public:
  void Add(const std::string& stage, double cost, double seconds) {
    if (cost <= 0) return;
    for (Work* work : {&stages_[stage], &all_}) {
      work->cost += cost;
      work->seconds += seconds;
    }
  }

  // The time that `costs` (by stage) will take, if the workers overlap as they have during the
  // `elapsed` seconds so far. Nothing until there is something to go by.
  std::optional<double> Seconds(const std::map<std::string, double>& costs, double elapsed) const {
    if (all_.seconds < 2 || all_.cost <= 0) return std::nullopt;
    double seconds = 0;
    for (const auto& [stage, cost] : costs) {
      const auto own = stages_.find(stage);
      const Work& work = own != stages_.end() && own->second.cost > 0 ? own->second : all_;
      seconds += cost * work.seconds / work.cost;
    }
    return seconds * std::min(1.0, elapsed / all_.seconds);
  }

 private:
  struct Work {
    double cost = 0;
    double seconds = 0;
  };

  std::map<std::string, Work> stages_;
  Work all_;
};

}  // namespace quarry
