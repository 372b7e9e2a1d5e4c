#include "stages/formats/gguf/header.h"

#include <algorithm>

namespace quarry::gguf {

void Header::SetCount(const std::string& key, int64_t value) {
  gguf_set_val_u32(context_.get(), key.c_str(), value);
}

void Header::SetReal(const std::string& key, double value) {
  gguf_set_val_f32(context_.get(), key.c_str(), static_cast<float>(value));
}

void Header::SetFlag(const std::string& key, bool value) {
  gguf_set_val_bool(context_.get(), key.c_str(), value);
}

void Header::SetText(const std::string& key, const std::string& value) {
  gguf_set_val_str(context_.get(), key.c_str(), value.c_str());
}

void Header::SetList(const std::string& key, std::span<const int32_t> values) {
  gguf_set_arr_data(context_.get(), key.c_str(), GGUF_TYPE_INT32, values.data(), values.size());
}

void Header::SetList(const std::string& key, std::span<const float> values) {
  gguf_set_arr_data(context_.get(), key.c_str(), GGUF_TYPE_FLOAT32, values.data(), values.size());
}

void Header::SetList(const std::string& key, std::span<const std::string> values) {
  std::vector<const char*> texts(values.size());
  std::ranges::transform(values, texts.begin(),
                         [](const std::string& text) { return text.c_str(); });
  gguf_set_arr_str(context_.get(), key.c_str(), texts.data(), texts.size());
}

void Header::AddConstant(const std::string& name, std::span<const float> values) {
  AddTensor(name, GGML_TYPE_F32, {std::ssize(values)});
  constants_.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  constants_.resize(GGML_PAD(constants_.size(), GGUF_DEFAULT_ALIGNMENT));
}

void Header::AddTensor(const std::string& name, ggml_type type, std::vector<int64_t> shape) {
  const ggml_context_ptr memory(ggml_init({.mem_size = ggml_tensor_overhead(), .no_alloc = true}));
  std::ranges::reverse(shape);
  ggml_tensor* tensor =
      ggml_new_tensor(memory.get(), type, static_cast<int>(shape.size()), shape.data());
  gguf_add_tensor(context_.get(), ggml_set_name(tensor, name.c_str()));
}

std::string Header::Bytes() const {
  std::string bytes(gguf_get_meta_size(context_.get()), '\0');
  gguf_get_meta_data(context_.get(), bytes.data());
  return bytes + constants_;
}

}  // namespace quarry::gguf
