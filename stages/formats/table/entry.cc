#include "stages/formats/table/entry.h"

#include <cmath>
#include <numeric>

namespace quarry::table {
namespace {

Entry Stack(std::string name, std::span<const Layer> layers, const char* suffix) {
  Entry entry{.name = std::move(name), .shape = {0}};
  for (const Layer& layer : layers) {
    entry.runs.push_back({entry.sources.size(), 0, layer.outputs});
    entry.sources.push_back({layer.name + suffix});
    entry.shape[0] += layer.outputs;
  }
  return entry;
}

}  // namespace

int64_t Entry::rows() const {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()) / width();
}

void Entry::ForEachRun(int64_t first, int64_t count,
                       const std::function<void(const Run&, int64_t)>& visit) const {
  int64_t start = 0;
  for (const Run& run : runs) {
    const int64_t from = std::max(first, start);
    const int64_t to = std::min(first + count, start + run.count);
    if (from < to) visit({run.source, run.first + from - start, to - from}, from - first);
    start += run.count;
  }
}

void Entry::Apply(std::span<float> row) const {
  MoveColumns(row);
  if (!changes_values()) return;
  for (float& x : row) x = is_rate ? -std::exp(x) : (x + offset) * gain;
}

void Entry::Undo(std::span<float> row) const {
  MoveColumns(row, /*back=*/true);
  if (!changes_values()) return;
  for (float& x : row) x = is_rate ? std::log(-x) : x / gain - offset;
}

Entry Weights(std::string name, std::span<const Layer> layers, int64_t inputs, Entry::Kind kind) {
  Entry entry = Stack(std::move(name), layers, ".weight");
  entry.kind = kind;
  entry.shape.push_back(inputs);
  for (size_t i = 0; i < layers.size(); ++i) entry.sources[i].layer = layers[i].name;
  return entry;
}

Entry Biases(std::string name, std::span<const Layer> layers) {
  return Stack(std::move(name), layers, ".bias");
}

Entry Whole(std::string name, std::string tensor, std::vector<int64_t> shape) {
  Entry entry{.name = std::move(name), .shape = std::move(shape), .sources = {{std::move(tensor)}}};
  entry.runs = {{0, 0, entry.rows()}};
  return entry;
}

Entry Norm(std::string name, std::string tensor, int64_t size, const Architecture& a) {
  Entry entry = Whole(std::move(name), std::move(tensor), {size});
  entry.offset = a.norm_offset;
  return entry;
}

Entry Embedding(std::string name, const Architecture& a) {
  Entry entry = Head(std::move(name), a);
  if (!a.tied) entry.sources = {{a.embedding()}};
  return entry;
}

Entry Head(std::string name, const Architecture& a) {
  Entry entry = Whole(std::move(name), a.head(), {a.vocabulary, a.width});
  entry.kind = Entry::kMatrix;
  entry.sources[0].layer = a.head_layer;
  return entry;
}

}  // namespace quarry::table
