#include "stages/summarize/statistics.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace quarry {

Estimate Mean(const std::vector<float>& values, int64_t run) {
  const int64_t size = std::ssize(values);
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / size;
  const int64_t runs = size > run ? size / run : std::min<int64_t>(size, 8);
  if (runs < 2) return {mean, 0};
  double squares = 0;
  for (int64_t i = 0; i < runs; ++i) {
    double excess = 0;
    for (int64_t at = i * size / runs; at < (i + 1) * size / runs; ++at)
      excess += values[at] - mean;
    squares += excess * excess;
  }
  return {mean, std::sqrt(squares * runs / (runs - 1)) / size};
}

Estimate Quantile(std::vector<float> values, int64_t run, double share) {
  if (std::ranges::any_of(values, [](float value) { return std::isnan(value); })) return {NAN, NAN};
  std::vector<float> sorted = values;
  std::ranges::sort(sorted);
  const auto at = [&](double own_share) {
    const double place = std::clamp(own_share, 0.0, 1.0) * static_cast<double>(sorted.size() - 1);
    return std::lerp(double{sorted[std::floor(place)]}, double{sorted[std::ceil(place)]},
                     place - std::floor(place));
  };
  // Woodruff's method: the error of the share that lies below it, seen through the quantiles. Their
  // slope is taken over two errors to each side, or as far as there are values.
  const double quantile = at(share);
  for (float& value : values) value = value <= quantile ? 1 : 0;
  const double error = Mean(values, run).error;
  if (error == 0) return {quantile, 0};
  const double low = std::max(0.0, share - 2 * error);
  const double high = std::min(1.0, share + 2 * error);
  return {quantile, error * (at(high) - at(low)) / (high - low)};
}

}  // namespace quarry
