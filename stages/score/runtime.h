#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "stages/stage.h"

namespace quarry {

// This worker has no ONNX Runtime, or too old a one.
class NoRuntime : public std::runtime_error {
  using runtime_error::runtime_error;
};

// An onnx output for the CPU, loaded in ONNX Runtime.
class OnnxSession {
 public:
  // Takes the library that QUARRY_ONNXRUNTIME names, or else ../lib/libonnxruntime.so from this
  // program. A file that is no such library is an InputError.
  explicit OnnxSession(const Files& folder);
  ~OnnxSession();

  // From one sample's ids to [tokens, vocabulary], which is valid until the next call.
  at::Tensor Logits(const at::Tensor& ids);

  const std::string& version() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace quarry
