#pragma once

#include <ggml-cpp.h>

#include <span>
#include <string>
#include <vector>

namespace quarry::gguf {

// All of a file that comes before the data of the tensors that jobs write.
class Header {
 public:
  Header() : context_(gguf_init_empty()) {}

  void SetCount(const std::string& key, int64_t value);
  void SetReal(const std::string& key, double value);
  void SetFlag(const std::string& key, bool value);
  void SetText(const std::string& key, const std::string& value);
  void SetList(const std::string& key, std::span<const int32_t> values);
  void SetList(const std::string& key, std::span<const float> values);
  void SetList(const std::string& key, std::span<const std::string> values);

  // A vector whose data the header holds. These come first.
  void AddConstant(const std::string& name, std::span<const float> values);
  // `shape` is outermost first.
  void AddTensor(const std::string& name, ggml_type type, std::vector<int64_t> shape);

  std::string Bytes() const;

 private:
  gguf_context_ptr context_;
  std::string constants_;
};

}  // namespace quarry::gguf
