#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>

#include "stages/stage.h"

namespace quarry {

// The ONNX Runtime library that QUARRY_ONNXRUNTIME names, or else ../lib/libonnxruntime.so from
// this program. Nothing if there is neither.
std::optional<fs::path> FindOnnxRuntime();

// An onnx output for the CPU, loaded in ONNX Runtime.
class OnnxSession {
 public:
  // A library that cannot be loaded, or cannot load the graph, is an InputError.
  OnnxSession(const fs::path& library, const Files& folder);
  ~OnnxSession();

  // From one sample's ids to [tokens, vocabulary], which is valid until the next call.
  at::Tensor Logits(const at::Tensor& ids);

  const std::string& version() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace quarry
