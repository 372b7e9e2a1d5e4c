#include "stages/formats/onnx/builder.h"

#include <algorithm>
#include <format>
#include <numeric>

#include "stages/messages.h"

namespace quarry::onnx_export {
namespace {

std::vector<Layer> Suffixed(std::vector<Layer> layers, const char* suffix) {
  for (Layer& layer : layers) layer.name += suffix;
  return layers;
}

}  // namespace

std::string WeightName(const std::string& scope) {
  std::string name = scope.substr(1);
  std::ranges::replace(name, '/', '.');
  return name;
}

Builder::Builder(Graph& graph, const Architecture& architecture,
                 const proto::OnnxSettings& settings, const LayerGrids& grids)
    : graph(graph),
      a(architecture),
      settings(settings),
      provider(FindProvider(settings.provider())),
      type(ActivationType(settings)),
      residual_type(HasWideResidual(architecture) ? kFp32 : type),
      grids_(grids) {}

Value Builder::Cast(const std::string& scope, const Value& x, Type from, Type to) const {
  return from == to ? x : Op(scope, "Cast", {x}, {{"to", int64_t{to}}});
}

Value Builder::Reshape(const std::string& scope, const Value& x, std::vector<int64_t> sizes) const {
  sizes.insert(sizes.begin(), {0, 0});
  return Op(scope, "Reshape", {x, graph.Ints(sizes)});
}

Values Builder::Split(const std::string& scope, const Value& x,
                      const std::vector<int64_t>& widths) const {
  return graph.Op(scope, "Split", std::ssize(widths), {x, graph.Ints(widths)}, {{"axis", -1}});
}

Values Builder::Deal(const std::string& scope, const Value& x, int64_t heads,
                     const std::vector<int64_t>& widths) const {
  Values parts =
      Split(scope, Reshape(scope, x, {heads, std::reduce(widths.begin(), widths.end())}), widths);
  for (size_t i = 0; i < parts.size(); ++i)
    parts[i] = Reshape(scope, parts[i], {heads * widths[i]});
  return parts;
}

Value Builder::Silu(const std::string& scope, const Value& x) const {
  return Op(scope, "Mul", {x, Op(scope, "Sigmoid", {x})});
}

std::optional<Grid> Builder::GridOf(const LayerSet& set) const {
  const auto found = grids_.find(set.layers.front().name);
  return found == grids_.end() ? std::nullopt : std::optional(FromMessage(found->second));
}

StoredMatrix Builder::Store(const std::string& scope, const LayerSet& set, int64_t experts) const {
  const std::string name = WeightName(scope) + (experts > 0 ? ".weight" : ".MatMul.weight");
  const auto dims = [&](std::vector<int64_t> row) {
    row.insert(row.begin(), set.outputs());
    if (experts > 0) row.insert(row.begin(), experts);
    return row;
  };
  const std::optional<Grid> found = GridOf(set);
  if (!found) {
    std::vector<Layer> sources = Suffixed(set.layers, ".weight");
    if (set.role == LayerSet::kLogits) sources.front().name = a.head();
    if (experts > 0)
      return {graph.Weight(name, type, dims({set.inputs}), {Content::kRows, sources, experts})};
    return {graph.Weight(name, type, {set.inputs, set.outputs()}, {Content::kColumns, sources})};
  }

  const Grid grid = *found;
  const int64_t groups = set.inputs / grid.group_size;
  const int64_t bytes = grid.group_size * grid.bits / 8;
  const auto part = [&](const std::string& suffix, Type own, std::vector<int64_t> row,
                        Content::Kind kind) {
    return graph.Weight(name + suffix, own, dims(std::move(row)),
                        {kind, set.layers, experts, grid.bits});
  };
  return {
      part(std::format("_Q{}", grid.bits), kUint8,
           experts > 0 ? std::vector{groups * bytes} : std::vector{groups, bytes}, Content::kCodes),
      part("_scales", type, {groups}, Content::kScales),
      grid.symmetric
          ? ""
          : part("_zero_points", kUint8, {(groups * grid.bits + 7) / 8}, Content::kZeroPoints),
      grid};
}

Value Builder::Linear(const std::string& scope, const LayerSet& set, const Value& x) const {
  const auto [weights, scales, zeros, grid] = Store(scope, set);
  Value y = !grid ? Op(scope, "MatMul", {x, weights})
                  : Op(scope, "MatMulNBits", {x, weights, scales, zeros},
                       {{"K", set.inputs},
                        {"N", set.outputs()},
                        {"bits", grid->bits},
                        {"block_size", grid->group_size},
                        {"accuracy_level", settings.accuracy_level()}});
  if (!set.bias) return y;
  return Op(scope, "Add",
            {y, graph.Weight(WeightName(scope) + ".Add.bias", type, {set.outputs()},
                             {Content::kRows, Suffixed(set.layers, ".bias")})});
}

Value Builder::Tensor(const std::string& name, const std::string& source, Type own_type,
                      const std::vector<int64_t>& dims, Content::Kind kind) const {
  return graph.Weight(name, own_type, dims, {kind, {{source, dims.front()}}});
}

Value Builder::Factors(const std::string& scope, const std::string& source, int64_t width,
                       Type own_type) const {
  return Tensor(WeightName(scope) + ".weight", source, own_type, {width}, Content::kFactors);
}

Value Builder::Norm(const std::string& scope, const std::string& source, const Value& x,
                    Type own_type) const {
  const Value factors = Factors(scope, source, a.width, own_type);
  if (provider.has_fused_ops) {
    return Op(scope, "SimplifiedLayerNormalization", {x, factors},
              {{"epsilon", a.norm_epsilon}, {"axis", -1}, {"stash_type", 1}});
  }
  const Value wide = Cast(scope, x, own_type, kFp32);
  const Value mean =
      Op(scope, "ReduceMean", {Op(scope, "Pow", {wide, graph.Float(kFp32, 2)}), graph.Ints({-1})});
  const Value size =
      Op(scope, "Sqrt", {Op(scope, "Add", {mean, graph.Float(kFp32, a.norm_epsilon)})});
  return Op(scope, "Mul", {Cast(scope, Op(scope, "Div", {wide, size}), kFp32, own_type), factors});
}

Value Builder::HeadNorm(const std::string& scope, const Value& x, const Value& factors,
                        int64_t heads, int64_t width, float epsilon) const {
  const Value normed =
      Op(scope, "SimplifiedLayerNormalization", {Reshape(scope, x, {heads, width}), factors},
         {{"epsilon", epsilon}, {"axis", -1}, {"stash_type", 1}});
  return Reshape(scope, normed, {heads * width});
}

Value Builder::Enter(const std::string& scope, const std::string& source, Stream& stream) const {
  const Value branch = std::exchange(stream.branch, "");
  if (branch.empty() || !provider.has_fused_ops) {
    if (!branch.empty()) stream.residual = Op(scope + "/sum", "Add", {stream.residual, branch});
    return Cast(scope, Norm(scope, source, stream.residual, residual_type), residual_type, type);
  }
  const Values outputs =
      graph.Op(scope, "SkipSimplifiedLayerNormalization", 4,
               {stream.residual, branch, Factors(scope, source, a.width, residual_type)},
               {{"epsilon", a.norm_epsilon}});
  graph.Rename(outputs[1], "");
  graph.Rename(outputs[2], "");
  stream.residual = outputs[3];
  return Cast(scope, outputs[0], residual_type, type);
}

}  // namespace quarry::onnx_export
