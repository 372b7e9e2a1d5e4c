#include "stages/formats/onnx/files.h"

#include <map>
#include <stdexcept>

namespace quarry::onnx_export {

TensorType TypeOf(const onnx::TensorProto& tensor) {
  static const std::map<int, std::string> kNames = {
      {kFp32, "F32"}, {kFp16, "F16"}, {kBf16, "BF16"}, {kUint8, "U8"}};
  return {kNames.at(tensor.data_type()), {tensor.dims().begin(), tensor.dims().end()}};
}

Place PlaceOf(const onnx::TensorProto& tensor) {
  const auto& entries = tensor.external_data();
  return {entries.at(0).value(), std::stoull(entries.at(1).value()),
          std::stoull(entries.at(2).value())};
}

void SetPlace(const Place& place, onnx::TensorProto& tensor) {
  tensor.set_data_location(onnx::TensorProto::EXTERNAL);
  tensor.clear_external_data();
  for (const auto& [key, value] : {std::pair("location", place.file),
                                   {"offset", std::to_string(place.offset)},
                                   {"length", std::to_string(place.length)}}) {
    onnx::StringStringEntryProto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
}

void WriteModel(const fs::path& path, onnx::GraphProto graph) {
  onnx::ModelProto model;
  model.set_ir_version(10);
  model.set_producer_name(kProducer);
  model.add_opset_import()->set_version(22);
  onnx::OperatorSetIdProto& own = *model.add_opset_import();
  own.set_domain(kRuntimeDomain);
  own.set_version(1);
  graph.set_name("main_graph");
  *model.mutable_graph() = std::move(graph);
  WriteFile(path, model.SerializeAsString());
}

onnx::ModelProto ReadModel(const fs::path& path) {
  onnx::ModelProto model;
  if (!model.ParseFromString(ReadFile(path)))
    throw std::runtime_error(path.string() + " is damaged");
  return model;
}

}  // namespace quarry::onnx_export
