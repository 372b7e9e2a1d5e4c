#pragma once

#include <nlohmann/json.hpp>

#include "model/chat.h"
#include "proto/tasks.pb.h"
#include "stages/formats/onnx/files.h"

namespace quarry::onnx_export {

// For onnxruntime-genai 0.18, which refuses any key that it does not know.
nlohmann::json GenaiConfig(const proto::ConfigureOnnxTask& task, const SideFiles& files);

// The source's, as the runtime can read it.
nlohmann::json TokenizerConfig(const SideFiles& files, int64_t context);

// What an MTP head with this graph adds to that, as a JSON merge patch.
nlohmann::json MtpPatch(const proto::ExportOnnxTask& task, const onnx::GraphProto& graph);

}  // namespace quarry::onnx_export
