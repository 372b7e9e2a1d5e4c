#include "model/config/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "model/config/keys.h"

namespace quarry {
namespace {

using namespace keys;

double YarnGain(const json& rope) {
  const double factor = Get<double>(rope, "factor");
  const auto gain = [&](double k) { return factor <= 1 ? 1 : 1 + 0.1 * k * std::log(factor); };
  const double over = Get<double>(rope, "mscale", 0);
  const double under = Get<double>(rope, "mscale_all_dim", 0);
  return Get<double>(rope, "attention_factor",
                     over != 0 && under != 0 ? gain(over) / gain(under) : gain(1));
}

// The share of channel pair `pair` that YaRN slows down.
double YarnShare(const json& rope, double theta, double trained, double width, double pair) {
  const auto pair_with = [&](double turns) {
    return width * std::log(trained / (2 * std::numbers::pi * turns)) / (2 * std::log(theta));
  };
  double low = pair_with(Get<double>(rope, "beta_fast", 32));
  double high = pair_with(Get<double>(rope, "beta_slow", 1));
  if (Get<bool>(rope, "truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, width - 1);
  return std::clamp((pair - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
}

double Llama3Share(const json& rope, double trained, double frequency) {
  const double low = Get<double>(rope, "low_freq_factor");
  const double high = Get<double>(rope, "high_freq_factor");
  const double turns = trained * frequency / (2 * std::numbers::pi);
  return 1 - std::clamp((turns - low) / (high - low), 0.0, 1.0);
}

// Divides each frequency by its own factor.
std::vector<float> Slowed(std::vector<float> frequencies, const json& rope, const char* key) {
  const auto factors = Get<std::vector<float>>(rope, key);
  if (factors.size() != frequencies.size() || std::ranges::min(factors) <= 0) {
    throw InputError("config.json: '{}' must be {} positive numbers", key, frequencies.size());
  }
  std::ranges::transform(frequencies, factors, frequencies.begin(), std::divides());
  return frequencies;
}

void MakeLong(const json& rope, double trained, double limit, Rope& result) {
  result.long_frequencies = Slowed(result.frequencies, rope, "long_factor");
  result.frequencies = Slowed(result.frequencies, rope, "short_factor");
  result.short_tokens = static_cast<int64_t>(trained);
  const double factor = std::max(1.0, Get<double>(rope, "factor", limit / trained));
  result.gain = Get<float>(rope, "attention_factor",
                           static_cast<float>(std::sqrt(1 + std::log(factor) / std::log(trained))));
}

// The channels of a head that turn.
double TurnedWidth(const json& config, const json& rope, const Family& family, int64_t head_width) {
  constexpr const char* kShare = "partial_rotary_factor";
  const auto share = Get<double>(rope, kShare, Get<double>(config, kShare, 1));
  if (share != 1 && !family.partial_rope) Unimplemented(kShare, share, "1");
  const double width = std::floor(share * static_cast<double>(head_width));
  if (share > 1 || width < 2 || std::fmod(width, 2) != 0) {
    throw InputError("config.json: '{}' is {}, which turns no whole pairs of a head's {} channels",
                     kShare, share, head_width);
  }
  return width;
}

Rope ReadRope(const json& config, const json& rope, double default_theta, const Family& family,
              int64_t head_width, RopeKeys& keys) {
  auto type = Get<std::string>(rope, "rope_type", Get<std::string>(rope, "type", "default"));
  if (family.type == "phi3" && (type == "su" || type == "yarn")) type = "longrope";
  const auto theta = Get<double>(rope, "rope_theta", default_theta);
  const auto limit = Get<double>(config, "max_position_embeddings");
  constexpr const char* kTrained = "original_max_position_embeddings";
  const auto trained = Get<double>(config, kTrained, Get<double>(rope, kTrained, limit));
  const double width = TurnedWidth(config, rope, family, head_width);
  keys = {type == "dynamic" ? "default" : type,
          theta,
          Get<double>(rope, "factor", 1),
          static_cast<int64_t>(trained),
          Get<double>(rope, "low_freq_factor", 0),
          Get<double>(rope, "high_freq_factor", 0),
          Get<double>(rope, "beta_fast", 32) == 32 && Get<double>(rope, "beta_slow", 1) == 1 &&
              Get<bool>(rope, "truncate", true)};

  Rope result;
  for (int pair = 0; pair < width / 2; ++pair) {
    double frequency = std::pow(theta, -2 * pair / width);
    double slowed = 0;
    if (type == "linear") {
      slowed = 1;
    } else if (type == "llama3") {
      slowed = Llama3Share(rope, trained, frequency);
    } else if (type == "yarn") {
      slowed = YarnShare(rope, theta, trained, width, pair);
    } else if (type != "default" && type != "dynamic" && type != "longrope") {
      // Dynamic scaling begins past max_position_embeddings, where no sample reaches.
      Unimplemented("rope_type", type, "default, linear, dynamic, llama3, yarn or longrope RoPE");
    }
    if (slowed > 0) frequency *= 1 - slowed + slowed / Get<double>(rope, "factor");
    if (!std::isfinite(frequency)) throw InputError("config.json: the RoPE settings are invalid");
    result.frequencies.push_back(static_cast<float>(frequency));
  }
  if (type == "yarn") result.gain = static_cast<float>(YarnGain(rope));
  if (type == "longrope") MakeLong(rope, trained, limit, result);
  return result;
}

}  // namespace

// Text has the same position on every axis of an M-RoPE, which makes it an ordinary one.
void ReadRopes(const json& config, const Family& family, ModelConfig& model) {
  Architecture& a = model.architecture;
  Require(config, "rope_interleaved", false);
  const json scaling = Section(config, "rope_scaling");
  const json parameters = Section(config, "rope_parameters");
  const auto theta = Get<double>(config, "rope_theta", 1e4);
  if (!family.gemma) {
    a.rope = ReadRope(config, scaling.empty() ? parameters : scaling, theta, family, a.head_width,
                      model.rope);
    if (a.window > 0) a.window_rope = a.rope;
    model.window_rope = model.rope;
    return;
  }
  json full = Section(parameters, "full_attention");
  full.update(scaling);
  a.rope = ReadRope(config, full, theta, family, a.head_width, model.rope);
  a.window_rope = ReadRope(config, Section(parameters, "sliding_attention"),
                           Get<double>(config, "rope_local_base_freq", 1e4), family, a.head_width,
                           model.window_rope);
}

std::vector<uint32_t> ReadSections(const json& config, const Rope& rope) {
  using Sections = std::vector<uint32_t>;
  json keys = Section(config, "rope_parameters");
  keys.update(Section(config, "rope_scaling"));
  const auto sections = Get<Sections>(keys, "mrope_section", Sections{11, 11, 10});
  const auto pairs = static_cast<uint32_t>(rope.frequencies.size());
  const bool fit = sections.size() == 3 && std::reduce(sections.begin(), sections.end()) == pairs;
  return fit ? sections : Sections{pairs, 0, 0};
}

}  // namespace quarry
