#include <numeric>

#include "base/digest.h"
#include "model/cpu/parallel.h"
#include "quant/bit_stream.h"
#include "stages/formats/table/table_format.h"
#include "stages/source_tensors.h"
#include "stages/stages.h"

namespace quarry {
namespace {

using table::Entry;
using table::Part;

// A task takes about this many values, which stay in its core's cache.
constexpr int64_t kBandValues = 1 << 16;
constexpr int64_t kWaveBands = 64;

// Reads rows of stored tensors, from any thread.
class Tensors {
 public:
  explicit Tensors(TensorIndex index) : index_(std::move(index)) {
    for (const auto& [name, tensor] : index_) {
      if (!files_.contains(tensor.path)) files_.emplace(tensor.path, File::Open(tensor.path));
    }
  }

  const TensorIndex& index() const { return index_; }

  // Valid until the thread reads more of the same type.
  template <typename T>
  std::span<T> Read(const StoredTensor& tensor, const Entry::Run& run, int64_t width) const {
    thread_local std::vector<T> values;
    if (std::ssize(values) < run.count * width) values.resize(run.count * width);
    const std::span own = std::span(values).first(run.count * width);
    ReadBytes(tensor, std::as_writable_bytes(own), run.first * width * sizeof(T),
              &files_.at(tensor.path));
    return own;
  }

 private:
  TensorIndex index_;
  std::map<fs::path, File> files_;
};

// Some rows of an item, as they will be stored.
class Band {
 public:
  Band(const Part::Item& item, int64_t first, int64_t rows) : item_(item), first_(first) {
    for (const Part::Place& place : item.places) bytes_.emplace_back(rows * place.row_bytes);
  }

  table::Planes Row(int64_t row) {
    table::Planes planes{};
    for (size_t i = 0; i < bytes_.size(); ++i)
      planes.at(i) = &bytes_[i][row * item_.places[i].row_bytes];
    return planes;
  }

  void Write(const std::vector<File>& files) const {
    for (size_t i = 0; i < bytes_.size(); ++i) {
      const Part::Place& place = item_.places[i];
      files[place.file].Write(place.offset + first_ * place.row_bytes, bytes_[i]);
    }
  }

 private:
  const Part::Item& item_;
  int64_t first_;
  std::vector<std::vector<std::byte>> bytes_;
};

class Exporter {
 public:
  Exporter(const proto::ExportTask& task, JobContext& job)
      : format_(table::FindTableFormat(task.format())),
        job_(job),
        part_(format_.Lay(task.family(), ArchitectureFromJson(task.weights().architecture()),
                          task.part())),
        source_(LocateTensors(task.weights())),
        tuned_(IndexParts(job, "quantized", kQuantizedFile)),
        importance_(IndexParts(job, "importance", kImportanceFile)) {
    for (const uint64_t size : part_.sizes) {
      files_.push_back(File::Create(job.Output(Part::FileName(files_.size()))));
      fs::resize_file(files_.back().path(), size);
      total_ += static_cast<double>(size);
    }
  }

  void Run() {
    for (const Part::Item& item : part_.items) Write(item);
    if (!format_.filing().sums) return;
    std::vector<std::string> sums(files_.size());
    ParallelFor(std::ssize(sums), [&](int64_t i) {
      sums[i] = Hasher(Hasher::Kind::kMd5).UpdateFromFile(files_[i].path()).Finish();
    });
    for (size_t i = 0; i < sums.size(); ++i) WriteFile(job_.Output(Part::SumName(i)), sums[i]);
  }

 private:
  void Write(const Part::Item& item) {
    const Entry& entry = item.entry;
    const table::Encoding& encoding = format_.FindEncoding(item.encoding);
    std::vector<std::vector<float>> importance;
    importance.reserve(entry.sources.size());
    for (const Entry::Source& source : entry.sources)
      importance.push_back(Importance(entry, source));

    const int64_t band_rows = CeilDiv(kBandValues, entry.width());
    for (int64_t wave = 0; wave < item.rows; wave += kWaveBands * band_rows) {
      const int64_t end = std::min(item.rows, wave + kWaveBands * band_rows);
      ParallelFor(CeilDiv(end - wave, band_rows), [&](int64_t i) {
        const int64_t first = wave + i * band_rows;
        const int64_t rows = std::min(band_rows, end - first);
        Band band(item, first, rows);
        entry.ForEachRun(item.first_row + first, rows, [&](const Entry::Run& run, int64_t row) {
          if (HasQuantizedLayer(tuned_.index(), entry.sources[run.source].layer)) {
            Pack(entry, run, encoding, band, row);
          } else {
            Encode(entry, run, encoding, importance[run.source], band, row);
          }
        });
        band.Write(files_);
      });
      for (const Part::Place& place : item.places) {
        files_[place.file].StartWriteback();
        done_ += static_cast<double>((end - wave) * place.row_bytes);
      }
      job_.ReportProgress(done_ / total_, std::nullopt);
    }
  }

  // Empty if there is none.
  std::vector<float> Importance(const Entry& entry, const Entry::Source& source) const {
    if (!importance_.contains(source.layer)) return {};
    std::vector<float> weights = ReadValues<float>(importance_.at(source.layer));
    // An input that calibration never moved must not lose its weights altogether.
    const float least = 1e-6F * std::reduce(weights.begin(), weights.end()) / std::ssize(weights);
    if (least == 0) return {};
    for (float& weight : weights) weight = std::max(weight, least);
    entry.MoveColumns(std::span(weights));
    return weights;
  }

  // These fill the band from its row `first` on.
  void Encode(const Entry& entry, const Entry::Run& run, const table::Encoding& encoding,
              const std::vector<float>& importance, Band& band, int64_t first) const {
    const StoredTensor& stored = source_.index().at(entry.sources[run.source].tensor);
    const table::Encoding& floats = *table::FindFloatEncoding(stored.type.dtype);
    const auto size = static_cast<int64_t>(floats.RowBytes(entry.width())[0]);
    const std::span bytes = source_.Read<std::byte>(stored, run, size);
    thread_local std::vector<float> row;
    row.resize(entry.width());
    for (int64_t i = 0; i < run.count; ++i) {
      floats.Decode({&bytes[i * size]}, row);
      entry.Apply(row);
      encoding.Encode(row, importance.empty() ? nullptr : importance.data(), band.Row(first + i));
    }
  }

  void Pack(const Entry& entry, const Entry::Run& run, const table::Encoding& encoding, Band& band,
            int64_t first) const {
    const StoredLayer layer = LocateLayer(tuned_.index(), entry.sources[run.source].layer);
    const int64_t words = layer.codes.type.shape[1];
    const int64_t groups = layer.scales.type.shape[1];
    const std::span packed = tuned_.Read<uint32_t>(layer.codes, run, words);
    const std::span scales = tuned_.Read<float>(layer.scales, run, groups);
    const std::span zeros = tuned_.Read<uint8_t>(layer.zeros, run, groups);
    std::vector<uint8_t> codes(entry.width());
    for (int64_t i = 0; i < run.count; ++i) {
      UnpackBits(&packed[i * words], static_cast<int>(32 * words / entry.width()), codes);
      entry.MoveColumns(std::span(codes));
      entry.MoveColumns(scales.subspan(i * groups, groups));
      entry.MoveColumns(zeros.subspan(i * groups, groups));
      encoding.Pack({codes, &scales[i * groups], &zeros[i * groups]}, band.Row(first + i));
    }
  }

  const table::TableFormat& format_;
  JobContext& job_;
  Part part_;
  Tensors source_;
  Tensors tuned_;
  TensorIndex importance_;
  std::vector<File> files_;
  // Bytes.
  double total_ = 0;
  double done_ = 0;
};

}  // namespace

void RunExport(JobContext& job) { Exporter(job.Settings<proto::ExportTask>(), job).Run(); }

}  // namespace quarry
