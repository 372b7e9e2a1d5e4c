#include "stages/formats/onnx/graph.h"

#include <algorithm>
#include <array>
#include <format>
#include <span>

#include "base/text.h"
#include "model/minifloat.h"

namespace quarry::onnx_export {
namespace {

constexpr auto kRuntimeOps = std::to_array<std::string_view>(
    {"CausalConvWithState", "GatedAdd", "GatedRMSNorm", "GatherBlockQuantized",
     "GroupQueryAttention", "LinearAttention", "LinearAttentionGate", "MRotaryEmbedding",
     "MatMulNBits", "MoE", "MultiHeadAttention", "QMoE", "RotaryEmbedding",
     "SkipSimplifiedLayerNormalization"});

template <typename T>
std::string Raw(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

void Set(const Attribute& value, onnx::AttributeProto& attribute) {
  using Proto = onnx::AttributeProto;
  if (const auto* whole = std::get_if<int64_t>(&value)) {
    attribute.set_type(Proto::INT);
    attribute.set_i(*whole);
  } else if (const auto* real = std::get_if<float>(&value)) {
    attribute.set_type(Proto::FLOAT);
    attribute.set_f(*real);
  } else if (const auto* text = std::get_if<std::string>(&value)) {
    attribute.set_type(Proto::STRING);
    attribute.set_s(*text);
  } else if (const auto* list = std::get_if<std::vector<int64_t>>(&value)) {
    attribute.set_type(Proto::INTS);
    attribute.mutable_ints()->Add(list->begin(), list->end());
  } else {
    attribute.set_type(Proto::GRAPH);
    *attribute.mutable_g() = std::get<onnx::GraphProto>(value);
  }
}

void Declare(const std::string& name, Type type, const Shape& shape, onnx::ValueInfoProto& info) {
  info.set_name(name);
  auto& tensor = *info.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(type);
  for (const auto& size : shape) {
    auto& dim = *tensor.mutable_shape()->add_dim();
    size.index() == 0 ? dim.set_dim_value(std::get<0>(size)) : dim.set_dim_param(std::get<1>(size));
  }
}

}  // namespace

Value Graph::Op(const std::string& scope, const std::string& op, const Values& inputs,
                const Attributes& attributes) {
  return Op(scope, op, 1, inputs, attributes).front();
}

Values Graph::Op(const std::string& scope, const std::string& op, int outputs, const Values& inputs,
                 const Attributes& attributes) {
  std::string name = std::format("{}/{}", scope, op);
  for (int i = 1; !names_.insert(name).second; ++i) name = std::format("{}/{}_{}", scope, op, i);

  onnx::NodeProto& node = *message_.add_node();
  node.set_name(name);
  node.set_op_type(op);
  if (std::ranges::count(kRuntimeOps, op) > 0) node.set_domain(kRuntimeDomain);
  node.mutable_input()->Add(inputs.begin(), inputs.end());
  for (int i = 0; i < outputs; ++i) node.add_output(std::format("{}/output_{}", name, i));
  for (const auto& [key, value] : attributes) {
    onnx::AttributeProto& attribute = *node.add_attribute();
    attribute.set_name(key);
    Set(value, attribute);
  }
  return {node.output().begin(), node.output().end()};
}

Value Graph::Rename(const Value& value, const Value& name) {
  for (onnx::NodeProto& node : *message_.mutable_node()) {
    std::ranges::replace(*node.mutable_input(), value, name);
    std::ranges::replace(*node.mutable_output(), value, name);
  }
  return name;
}

Value Graph::Constant(const std::string& text, Type type, int64_t size, std::string bytes) {
  Value name = std::format("/model/constants/{}/{}", onnx::TensorProto::DataType_Name(type), text);
  if (!names_.insert(name).second) return name;

  onnx::NodeProto& node = *message_.add_node();
  node.set_name(name);
  node.set_op_type("Constant");
  node.add_output(name);
  onnx::AttributeProto& attribute = *node.add_attribute();
  attribute.set_name("value");
  attribute.set_type(onnx::AttributeProto::TENSOR);
  attribute.mutable_t()->set_data_type(type);
  if (size > 0) attribute.mutable_t()->add_dims(size);
  attribute.mutable_t()->set_raw_data(std::move(bytes));
  return name;
}

Value Graph::Int(int64_t value) { return Constant(std::to_string(value), kInt64, 0, Raw(value)); }

Value Graph::Ints(const std::vector<int64_t>& values) {
  std::vector<std::string> words;
  std::string bytes;
  for (const int64_t value : values) {
    words.push_back(std::to_string(value));
    bytes += Raw(value);
  }
  return Constant("[" + Join(words) + "]", kInt64, std::ssize(values), bytes);
}

Value Graph::Float(Type type, float value, int64_t size) {
  const std::string one =
      type == kFp32 ? Raw(value) : Raw(type == kFp16 ? EncodeHalf(value) : EncodeBfloat(value));
  std::string bytes = one;
  for (int64_t i = 1; i < size; ++i) bytes += one;
  return Constant(size > 0 ? std::format("{} x {}", size, value) : std::format("{}", value), type,
                  size, bytes);
}

Value Graph::Bools(const std::vector<bool>& values) {
  std::string digits;
  for (const bool value : values) digits += value ? '1' : '0';
  return Constant(digits, onnx::TensorProto::BOOL, std::ssize(values),
                  {values.begin(), values.end()});
}

Value Graph::Input(const std::string& name, Type type, const Shape& shape) {
  Declare(name, type, shape, *message_.add_input());
  return name;
}

Value Graph::Output(const Value& value, const std::string& name, Type type, const Shape& shape) {
  Declare(name, type, shape, *message_.add_output());
  // Callers of a bare session take the first.
  if (name == "logits") message_.mutable_output()->SwapElements(0, message_.output_size() - 1);
  return Rename(value, name);
}

Value Graph::Weight(const std::string& name, Type type, const std::vector<int64_t>& dims,
                    Content content) {
  if (!names_.insert(name).second) return name;
  onnx::TensorProto& tensor = *message_.add_initializer();
  tensor.set_name(name);
  tensor.set_data_type(type);
  tensor.mutable_dims()->Add(dims.begin(), dims.end());
  tensor.set_doc_string(ToJson(content));
  if (const auto found = shared_.find(name);
      found != shared_.end() && found->second.doc_string() == tensor.doc_string()) {
    tensor = found->second;
    return name;
  }
  const Place place{data_file_, Aligned(bytes_), TypeOf(tensor).bytes()};
  SetPlace(place, tensor);
  bytes_ = place.offset + place.length;
  stored_.push_back({tensor, std::move(content)});
  return name;
}

void Graph::ShareWith(const onnx::GraphProto& other) {
  for (const onnx::TensorProto& tensor : other.initializer()) shared_[tensor.name()] = tensor;
}

}  // namespace quarry::onnx_export
