#pragma once

#include <optional>
#include <string>

#include "stages/formats/format.h"
#include "stages/formats/onnx/graph.h"
#include "stages/formats/onnx/target.h"

namespace quarry::onnx_export {

inline constexpr const char* kBatch = "batch_size";
inline constexpr const char* kSequence = "sequence_length";

// The residual stream, and what a block has still to add to it, if anything.
struct Stream {
  Value residual;
  Value branch;
};

// A layer set's weights. In float, there are no scales; if symmetric, no zero points.
struct StoredMatrix {
  Value weights;
  Value scales;
  Value zeros;
  std::optional<Grid> grid;
};

// The operations that a decoder's graph is made of, in the form that a provider takes. Activations
// are [batch, sequence, width]. A `scope` is the start of the names of nodes and weights.
class Builder {
 public:
  // All must outlive it. `grids` need to have only the layers that are added.
  Builder(Graph& graph, const Architecture& architecture, const proto::OnnxSettings& settings,
          const LayerGrids& grids);

  Value Op(const std::string& scope, const std::string& op, const Values& inputs,
           const Attributes& attributes = {}) const {
    return graph.Op(scope, op, inputs, attributes);
  }
  Value Cast(const std::string& scope, const Value& x, Type from, Type to) const;
  // Of all but the batch and the sequence.
  Value Reshape(const std::string& scope, const Value& x, std::vector<int64_t> sizes) const;
  Values Split(const std::string& scope, const Value& x, const std::vector<int64_t>& widths) const;
  // `x` has `heads` runs of columns, each with parts of these widths. Gives each kind of part.
  Values Deal(const std::string& scope, const Value& x, int64_t heads,
              const std::vector<int64_t>& widths) const;
  Value Silu(const std::string& scope, const Value& x) const;

  // Nothing if it stays in float.
  std::optional<Grid> GridOf(const LayerSet& set) const;
  // With `experts`, the set is the first expert's.
  StoredMatrix Store(const std::string& scope, const LayerSet& set, int64_t experts = 0) const;
  Value Linear(const std::string& scope, const LayerSet& set, const Value& x) const;
  // One of the source's tensors.
  Value Tensor(const std::string& name, const std::string& source, Type own_type,
               const std::vector<int64_t>& dims, Content::Kind kind = Content::kRows) const;

  // RMS norms, over the last axis or over each head. `source` is the name of their weight.
  Value Factors(const std::string& scope, const std::string& source, int64_t width,
                Type own_type) const;
  Value Norm(const std::string& scope, const std::string& source, const Value& x,
             Type own_type) const;
  Value HeadNorm(const std::string& scope, const Value& x, const Value& factors, int64_t heads,
                 int64_t width, float epsilon) const;

  // Adds the branch to the residual stream, and gives the sum normalized.
  Value Enter(const std::string& scope, const std::string& source, Stream& stream) const;

  Graph& graph;
  const Architecture& a;
  const proto::OnnxSettings& settings;
  const Provider& provider;
  // Of activations, and of the residual stream.
  const Type type;
  const Type residual_type;

 private:
  const LayerGrids& grids_;
};

// "/model/layers.3/attn" gives "model.layers.3.attn".
std::string WeightName(const std::string& scope);

}  // namespace quarry::onnx_export
