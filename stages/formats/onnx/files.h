#pragma once

#include <onnx/onnx_pb.h>

#include <cstdint>
#include <string>

#include "model/safetensors.h"

namespace quarry::onnx_export {

inline constexpr const char* kProducer = "quarry";

inline constexpr const char* kModelFile = "model.onnx";
inline constexpr const char* kModelDataFile = "model.onnx.data";
inline constexpr const char* kMtpFile = "mtp.onnx";
inline constexpr const char* kMtpDataFile = "mtp.onnx.data";
inline constexpr const char* kConfigFile = "genai_config.json";

// Of ONNX Runtime's own operators.
inline constexpr const char* kRuntimeDomain = "com.microsoft";

using Type = onnx::TensorProto::DataType;
inline constexpr Type kFp32 = onnx::TensorProto::FLOAT;
inline constexpr Type kFp16 = onnx::TensorProto::FLOAT16;
inline constexpr Type kBf16 = onnx::TensorProto::BFLOAT16;
inline constexpr Type kUint8 = onnx::TensorProto::UINT8;
inline constexpr Type kInt32 = onnx::TensorProto::INT32;
inline constexpr Type kInt64 = onnx::TensorProto::INT64;

// Of a weight, in safetensors' terms.
TensorType TypeOf(const onnx::TensorProto& tensor);

// Where a weight's bytes lie.
struct Place {
  std::string file;
  uint64_t offset;
  uint64_t length;
};
Place PlaceOf(const onnx::TensorProto& tensor);
void SetPlace(const Place& place, onnx::TensorProto& tensor);

// The runtime computes on weights where they are mapped, so they begin on a cache line.
constexpr uint64_t Aligned(uint64_t offset) { return (offset + 63) / 64 * 64; }

// Parts begin on a page, so that a file system that can share their bytes need not copy them.
constexpr uint64_t PageAligned(uint64_t offset) { return (offset + 4095) / 4096 * 4096; }

// A part of a graph is stored as a model too, though it is no valid one.
void WriteModel(const fs::path& path, onnx::GraphProto graph);
onnx::ModelProto ReadModel(const fs::path& path);

}  // namespace quarry::onnx_export
