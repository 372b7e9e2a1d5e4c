#pragma once

#include <onnx/onnx_pb.h>

#include <map>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "stages/formats/onnx/content.h"
#include "stages/formats/onnx/files.h"

namespace quarry::onnx_export {

// The name of a node's output, an input or a weight. Empty for an input that is left out.
using Value = std::string;
using Values = std::vector<Value>;

using Attribute = std::variant<int64_t, float, std::string, std::vector<int64_t>, onnx::GraphProto>;
using Attributes = std::map<std::string, Attribute>;

// Sizes, or their names.
using Shape = std::vector<std::variant<int64_t, std::string>>;

// Collects a graph, or a part of one. It reads no weights, but gives each a place in a data file.
class Graph {
 public:
  explicit Graph(std::string data_file = kModelDataFile) : data_file_(std::move(data_file)) {}

  // Adds the node SCOPE/OP.
  Value Op(const std::string& scope, const std::string& op, const Values& inputs,
           const Attributes& attributes = {});
  Values Op(const std::string& scope, const std::string& op, int outputs, const Values& inputs,
            const Attributes& attributes);
  // Throughout this graph. An output that is renamed to nothing is not computed.
  Value Rename(const Value& value, const Value& name);

  // Constants. Without a size, a scalar.
  Value Int(int64_t value);
  Value Ints(const std::vector<int64_t>& values);
  Value Float(Type type, float value, int64_t size = 0);
  Value Bools(const std::vector<bool>& values);

  Value Input(const std::string& name, Type type, const Shape& shape);
  Value Output(const Value& value, const std::string& name, Type type, const Shape& shape);

  // Adding a name again changes nothing.
  Value Weight(const std::string& name, Type type, const std::vector<int64_t>& dims,
               Content content);
  // From now on, weights that `other` has too stay in its file.
  void ShareWith(const onnx::GraphProto& other);

  const onnx::GraphProto& message() const { return message_; }

  struct Stored {
    onnx::TensorProto tensor;
    Content content;
  };
  // The weights in its own data file, and that file's size.
  const std::vector<Stored>& stored() const { return stored_; }
  uint64_t bytes() const { return bytes_; }

 private:
  Value Constant(const std::string& text, Type type, int64_t size, std::string bytes);

  std::string data_file_;
  onnx::GraphProto message_;
  std::set<std::string> names_;
  std::map<std::string, onnx::TensorProto> shared_;
  std::vector<Stored> stored_;
  uint64_t bytes_ = 0;
};

}  // namespace quarry::onnx_export
