#pragma once

#include <string_view>

namespace quarry {

// What sets a family of models apart from Llama.
struct Family {
  // Which blocks have which Mixing, where `layer_types` does not say.
  enum Pattern {
    kAllFull,
    // All are windowed if `sliding_window` is not null.
    kAllWindowed,
    // Those from `max_window_layers` on are windowed.
    kLateWindowed,
    // All but every `sliding_window_pattern`th are windowed.
    kMostlyWindowed,
    // All but every `full_attention_interval`th are delta nets.
    kMostlyDelta
  };
  enum Bias { kNoBias, kConfiguredBias, kQkvBias };

  std::string_view type;
  // The type that holds it under `text_config`, beside a vision tower.
  std::string_view wrapper;
  // As JSON: what transformers takes for keys that are left out, and keys that it does not read,
  // with the value that describes its mathematics.
  std::string_view defaults = "{}";
  std::string_view fixed = "{}";

  Pattern pattern = kAllFull;
  Bias bias = kConfiguredBias;
  bool experts = false;
  bool partial_rope = false;
  bool mtp = false;
  // Its published configs name code of their own, which transformers has taken in.
  bool adopted_code = false;

  // See Architecture.
  bool qk_norm = false;
  bool gated_attention = false;
  bool joined_layers = false;
  bool offset_norms = false;
  bool interleaved_delta = false;
  bool mixtral_names = false;
  // Sandwich norms, GELU, gains on embeddings and queries, and a RoPE of their own for windows.
  bool gemma = false;
};

// By its own type or its wrapper's. An unknown one is an InputError.
const Family& FindFamily(std::string_view type);

}  // namespace quarry
