#pragma once

#include <algorithm>

namespace quarry {

// When a job should save its state: every `interval` seconds, or less often where saving would
// take over 5 % of the time.
class SaveTimer {
 public:
  SaveTimer(double interval, double now) : interval_(interval), due_(now + interval) {}

  bool Due(double now) const { return now >= due_; }

  void Saved(double start, double end) {
    constexpr double kWorkPerSave = 19;
    due_ = end + std::max(interval_, kWorkPerSave * (end - start));
  }

 private:
  double interval_;
  double due_;
};

}  // namespace quarry
