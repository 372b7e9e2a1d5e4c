#pragma once

#include <array>
#include <bitset>
#include <chrono>
#include <string>

namespace quarry {

// A cron expression in a time zone. Times are seconds since 1970.
class Schedule {
 public:
  // A fault in either, or a date that never comes, is an InputError.
  Schedule(const std::string& cron, const std::string& zone);

  // The first time due after this one. Where the clocks change, a time that is skipped is due at
  // the change, and one that comes twice is due once.
  int64_t Next(int64_t after) const;

  // The zone's date, counted from 1970.
  int64_t Day(int64_t time) const;

  // "2027-01-04 02:00 CET".
  std::string Show(int64_t time) const;

 private:
  bool IsDue(std::chrono::local_days day) const;

  // Minutes, hours, days of the month, months, and days of the week.
  std::array<std::bitset<64>, 5> fields_;
  // As in cron, a day need match only one of its two fields if neither begins with a star.
  bool either_day_ = false;
  const std::chrono::time_zone* zone_;
};

}  // namespace quarry
