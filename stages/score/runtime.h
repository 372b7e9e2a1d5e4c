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

// An onnx output for the CPU, loaded in ONNX Runtime. Its head runs apart from the rest, so that a
// sample's logits need not all be held at once.
class OnnxSession {
 public:
  // Takes the library that QUARRY_ONNXRUNTIME names, or else ../lib/libonnxruntime.so from this
  // program. A file that is no such library is an InputError.
  OnnxSession(const Files& folder, int64_t head_width);
  ~OnnxSession();

  // Takes one sample through all but the head.
  void Read(const at::Tensor& ids);
  // Fills [positions, vocabulary] for that sample's positions from `first`.
  void Logits(int64_t first, const at::Tensor& logits);

  const std::string& version() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace quarry
