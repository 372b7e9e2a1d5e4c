#pragma once

#include <cstdint>
#include <string_view>

namespace quarry {

// What the planner knows of a stage. The version is part of every job's key: raise it whenever the
// same settings and inputs would give another result. proto/tasks.proto describes each stage.
struct StageDescription {
  std::string_view name;
  uint32_t version;
};

inline constexpr StageDescription kFetchStage{"fetch", 1};
inline constexpr StageDescription kCheckStage{"check", 1};
inline constexpr StageDescription kCalibrateStage{"calibrate", 1};
inline constexpr StageDescription kSampleStage{"sample", 1};
inline constexpr StageDescription kCacheInputsStage{"cache_inputs", 1};
inline constexpr StageDescription kTuneStage{"tune", 1};
inline constexpr StageDescription kPackStage{"pack", 1};
inline constexpr StageDescription kAssembleStage{"assemble", 1};
inline constexpr StageDescription kEvalStage{"eval", 1};
inline constexpr StageDescription kScoreStage{"score", 1};

}  // namespace quarry
