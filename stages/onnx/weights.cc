#include "stages/onnx/weights.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "model/tensor_io.h"
#include "stages/source_tensors.h"
#include "stages/tune/tune.h"

namespace quarry::onnx_export {
namespace {

// Rows are converted in bands of about this many bytes. Those that become columns go in wider ones,
// as each of their columns takes a write.
constexpr int64_t kBandBytes = 1 << 20;
constexpr int64_t kColumnBandBytes = 16 << 20;

class Writer {
 public:
  Writer(const proto::ExportOnnxTask& task, const fs::path& path, JobContext& job)
      : norm_offset_(ArchitectureFromJson(task.weights().architecture()).norm_offset),
        source_(LocateTensors(task.weights())),
        rounded_(task.has_tuning() ? Tune(task.tuning(), job) : QuantizedLayers()),
        quantized_(IndexInMemory(rounded_)),
        file_(File::Create(path)) {
    quantized_.merge(IndexParts(job, "quantized", kQuantizedFile));
  }

  void Write(const onnx::TensorProto& tensor, const Content& content) {
    const Place place = PlaceOf(tensor);
    const Type stored = static_cast<Type>(tensor.data_type());
    type_ = stored == kFp32 ? at::kFloat : stored == kFp16 ? at::kHalf : at::kBFloat16;
    offset_ = place.offset;
    if (content.kind == Content::kZeros) {
      file_.Write(offset_, std::vector<std::byte>(place.length));
    } else if (!content.tables.empty()) {
      for (const RopeTable& table : content.tables) WriteTable(table, content.kind);
    } else if (content.experts > 0) {
      for (int64_t expert = 0; expert < content.experts; ++expert) WriteExpert(content, expert);
    } else {
      for (const Layer& source : content.sources) WriteRows(content, source);
    }
    file_.StartWriteback();
  }

 private:
  const StoredTensor& Locate(const Content& content, const std::string& name) const {
    if (!content.is_quantized()) return source_.at(name);
    const StoredLayer layer = LocateLayer(quantized_, name);
    return content.kind == Content::kCodes    ? layer.codes
           : content.kind == Content::kScales ? layer.scales
                                              : layer.zeros;
  }

  at::Tensor Convert(const Content& content, const at::Tensor& rows) const {
    switch (content.kind) {
      case Content::kCodes:
        return rows;
      case Content::kZeroPoints: {
        if (content.bits == 8) return rows;
        const at::Tensor pairs =
            at::constant_pad_nd(rows, {0, rows.size(1) % 2}).unflatten(1, {-1, 2});
        return pairs.select(2, 0).add(pairs.select(2, 1), 16);
      }
      case Content::kFactors:
        return rows.to(at::kFloat).add(norm_offset_).to(type_);
      case Content::kDecayRates:
        return rows.to(at::kFloat).exp().neg();
      default:
        return rows.to(type_);
    }
  }

  void Append(const at::Tensor& values) {
    file_.Write(offset_, Bytes(values.contiguous()));
    offset_ += values.nbytes();
  }

  void WriteRows(const Content& content, const Layer& source) {
    const StoredTensor& stored = Locate(content, source.name);
    const bool turns = content.kind == Content::kColumns;
    const int64_t band =
        1 + (turns ? kColumnBandBytes : kBandBytes) * source.outputs / stored.type.bytes();
    for (int64_t first = 0; first < source.outputs; first += band) {
      const at::Tensor rows = Convert(content, LoadRows(stored, first, band));
      turns ? AppendColumns(rows.t().contiguous(), content.rows()) : Append(rows);
    }
  }

  // To a matrix that has `width` columns in all.
  void AppendColumns(const at::Tensor& columns, int64_t width) {
    const uint64_t run = columns.nbytes() / columns.size(0);
    for (int64_t row = 0; row < columns.size(0); ++row) {
      file_.Write(offset_ + row * width * columns.itemsize(),
                  Bytes(columns).subspan(row * run, run));
    }
    offset_ += run;
  }

  void WriteExpert(const Content& content, int64_t expert) {
    const StoredTensor& one = Locate(content, content.sources.front().name);
    const int64_t rows = one.type.shape[0];
    const int64_t band = 1 + kBandBytes * rows / one.type.bytes();
    for (int64_t first = 0; first < rows; first += band) {
      std::vector<at::Tensor> parts;
      parts.reserve(content.sources.size());
      for (const Layer& source : content.sources) {
        parts.push_back(
            Convert(content, LoadRows(Locate(content, content.Name(source, expert)), first, band)));
      }
      Append(at::stack(parts, 1));
    }
  }

  void WriteTable(RopeTable table, Content::Kind kind) {
    constexpr int64_t kBand = 4096;
    const at::Tensor frequencies =
        at::from_blob(table.frequencies.data(), {std::ssize(table.frequencies)});
    for (int64_t first = 0; first < table.positions; first += kBand) {
      const at::Tensor angles =
          at::arange(first, std::min(first + kBand, table.positions), at::kFloat)
              .outer(frequencies);
      Append((kind == Content::kCosines ? angles.cos() : angles.sin()).mul_(table.gain).to(type_));
    }
  }

  float norm_offset_;
  TensorIndex source_;
  QuantizedLayers rounded_;
  TensorIndex quantized_;
  File file_;
  // Of the weight in hand: the type of its floats, and where it goes on.
  at::ScalarType type_ = at::kFloat;
  uint64_t offset_ = 0;
};

}  // namespace

void WriteWeights(const Graph& graph, const proto::ExportOnnxTask& task, const fs::path& path,
                  JobContext& job) {
  Writer writer(task, path, job);
  for (const auto& [tensor, content] : graph.stored()) {
    job.ReportProgress(static_cast<double>(PlaceOf(tensor).offset) / graph.bytes(), std::nullopt);
    writer.Write(tensor, content);
  }
}

}  // namespace quarry::onnx_export
