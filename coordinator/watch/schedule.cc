#include "coordinator/watch/schedule.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <regex>
#include <sstream>
#include <vector>

#include "base/error.h"
#include "base/text.h"

namespace quarry {
namespace {

using namespace std::chrono;  // NOLINT(google-build-using-namespace)

constexpr size_t kLongestCron = 500;
// From one 29 February to the next, across a century.
constexpr days kLongestGap(8 * 366);

struct Field {
  const char* name;
  int low;
  int high;
  // Three letters for each value.
  std::string_view words;
};

constexpr std::array kFields = {
    Field{"minute", 0, 59}, Field{"hour", 0, 23}, Field{"day", 1, 31},
    Field{"month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"},
    Field{"weekday", 0, 7, "sun mon tue wed thu fri sat"}};

std::bitset<64> ParseField(const std::string& text, const Field& field) {
  static const std::regex kItem(
      R"((?:\*|(\d{1,2}|[a-z]{3})(?:-(\d{1,2}|[a-z]{3}))?)(?:/(\d{1,2}))?)");
  const auto number = [&](const std::string& word) {
    if (word.size() < 3) return std::stoi(word);
    const size_t at = field.words.find(word);
    return at == std::string::npos ? -1 : field.low + static_cast<int>(at / 4);
  };
  std::bitset<64> values;
  std::istringstream items(text + ",");
  for (std::string item; std::getline(items, item, ',');) {
    std::smatch match;
    const bool matches = std::regex_match(item, match, kItem);
    const int first = match[1].matched ? number(match[1]) : field.low;
    const bool is_single = match[1].matched && !match[3].matched;
    int last = match[2].matched ? number(match[2]) : is_single ? first : field.high;
    if (match[2] == "sun" && last == 0 && first > 0) last = field.high;
    const int step = match[3].matched ? std::stoi(match[3]) : 1;
    if (!matches || first < field.low || last < first || last > field.high || step == 0) {
      throw InputError(
          "the schedule's {} cannot be '{}'; it is from {} to {}, or a range, a list, * or */N",
          field.name, item, field.low, field.high);
    }
    for (int value = first; value <= last; value += step) values.set(value);
  }
  return values;
}

const time_zone* FindZone(const std::string& name) {
  std::vector<std::string> names;
  for (const time_zone& zone : get_tzdb().zones) names.emplace_back(zone.name());
  for (const time_zone_link& link : get_tzdb().links) names.emplace_back(link.name());
  if (std::ranges::contains(names, name)) return locate_zone(name);
  const std::string nearest = Nearest(name.substr(0, 100), names);
  if (Lower(nearest) == Lower(name)) return locate_zone(nearest);
  throw InputError(
      "unknown time_zone '{}'; use a name such as Europe/Berlin, or did you mean '{}'?", name,
      nearest);
}

}  // namespace

Schedule::Schedule(const std::string& cron, const std::string& zone) : zone_(FindZone(zone)) {
  const std::map<std::string, std::string> shortcuts = {{"@hourly", "0 * * * *"},
                                                        {"@daily", "0 0 * * *"},
                                                        {"@midnight", "0 0 * * *"},
                                                        {"@weekly", "0 0 * * 0"},
                                                        {"@monthly", "0 0 1 * *"}};
  const std::string text = Lower(cron);
  std::istringstream stream(shortcuts.contains(text) ? shortcuts.at(text) : text);
  const std::vector<std::string> words(std::istream_iterator<std::string>(stream), {});
  if (words.size() != kFields.size() || cron.size() > kLongestCron) {
    throw InputError(
        "a schedule has five fields: minute, hour, day, month and weekday, as in \"0 2 * * *\"");
  }
  for (size_t i = 0; i < words.size(); ++i) fields_[i] = ParseField(words[i], kFields[i]);
  if (fields_[4][7]) fields_[4].set(0);
  either_day_ = !words[2].starts_with('*') && !words[4].starts_with('*');
  if (Next(0) == INT64_MAX)
    throw InputError("the schedule '{}' names a date that never comes", cron);
}

bool Schedule::IsDue(local_days day) const {
  const year_month_day date(day);
  const bool in_month = fields_[2][static_cast<unsigned>(date.day())];
  const bool in_week = fields_[4][weekday(day).c_encoding()];
  return fields_[3][static_cast<unsigned>(date.month())] &&
         (either_day_ ? in_month || in_week : in_month && in_week);
}

int64_t Schedule::Next(int64_t after) const {
  const local_days first{days(Day(after))};
  // A date on a given weekday can take that much longer.
  for (local_days day = first; day < first + 7 * kLongestGap; ++day) {
    if (!IsDue(day)) continue;
    for (int minute = 0; minute < 24 * 60; ++minute) {
      if (!fields_[0][minute % 60] || !fields_[1][minute / 60]) continue;
      const sys_seconds due = zone_->to_sys(local_seconds(day + minutes(minute)), choose::earliest);
      if (due.time_since_epoch().count() > after) return due.time_since_epoch().count();
    }
  }
  return INT64_MAX;
}

int64_t Schedule::Day(int64_t time) const {
  return floor<days>(zone_->to_local(sys_seconds(seconds(time)))).time_since_epoch().count();
}

std::string Schedule::Show(int64_t time) const {
  return std::format("{:%F %R %Z}", zoned_time(zone_, sys_seconds(seconds(time))));
}

}  // namespace quarry
