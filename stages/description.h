#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace quarry {

// What the planner knows of a stage. The version is part of every job's key: raise it whenever the
// same settings and inputs would give another result. proto/tasks.proto describes each stage.
struct StageDescription {
  std::string_view name;
  uint32_t version;
  // Most of its time goes to matrix products.
  bool suits_gpu = false;

  bool operator==(const StageDescription&) const = default;
};

inline constexpr StageDescription kFetchStage{"fetch", 1};
inline constexpr StageDescription kPublishStage{"publish", 1};
inline constexpr StageDescription kCheckStage{"check", 3};
inline constexpr StageDescription kCalibrateStage{"calibrate", 1};
inline constexpr StageDescription kSampleStage{"sample", 5, true};
inline constexpr StageDescription kCacheInputsStage{"cache_inputs", 5, true};
inline constexpr StageDescription kSensitivityStage{"sensitivity", 2, true};
inline constexpr StageDescription kTuneStage{"tune", 4, true};
inline constexpr StageDescription kPackStage{"pack", 2};
inline constexpr StageDescription kAssembleStage{"assemble", 2};
inline constexpr StageDescription kCheckRangeStage{"check_range", 1};
inline constexpr StageDescription kConfigureOnnxStage{"configure_onnx", 1};
inline constexpr StageDescription kExportOnnxStage{"export_onnx", 1};
inline constexpr StageDescription kBuildMtpStage{"build_mtp", 1};
inline constexpr StageDescription kJoinOnnxStage{"join_onnx", 1};
inline constexpr StageDescription kExportStage{"export", 1};
inline constexpr StageDescription kJoinStage{"join", 1};
inline constexpr StageDescription kPassageStage{"passage", 2};
inline constexpr StageDescription kQuestionsStage{"questions", 1};
inline constexpr StageDescription kAdoptStage{"adopt", 2};
inline constexpr StageDescription kEvalStage{"eval", 5, true};
inline constexpr StageDescription kScoreStage{"score", 5, true};
inline constexpr StageDescription kDraftStage{"draft", 2, true};
inline constexpr StageDescription kAnswerStage{"answer", 2, true};
inline constexpr StageDescription kSummarizeStage{"summarize", 1};

// The name of one part of an input that comes in parts.
inline std::string PartName(const std::string& input, size_t part) {
  return input + "." + std::to_string(part);
}

}  // namespace quarry
