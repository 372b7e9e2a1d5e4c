#include "stages/formats/table/read_back.h"

#include "base/error.h"

namespace quarry::table {
namespace {

struct Located {
  Entry entry;
  const Encoding* encoding;
  std::vector<StoredTensor> planes;

  // Fills `values` from the entry's row `first` on.
  void Decode(int64_t first, std::span<float> values) const {
    const int64_t width = entry.width();
    const std::vector<uint64_t> sizes = encoding->RowBytes(width);
    const int64_t band = 1 + (1 << 18) / width;
    std::array<std::vector<std::byte>, 2> bytes;
    for (int64_t row = 0, rows = std::ssize(values) / width; row < rows; ++row) {
      Planes own{};
      for (size_t plane = 0; plane < sizes.size(); ++plane) {
        if (row % band == 0) {
          bytes.at(plane).resize(std::min(band, rows - row) * sizes[plane]);
          ReadBytes(planes.at(plane), bytes[plane], (first + row) * sizes[plane]);
        }
        own[plane] = &bytes[plane][row % band * sizes[plane]];
      }
      encoding->Decode(own, values.subspan(row * width, width));
      entry.Undo(values.subspan(row * width, width));
    }
  }
};

// One of the source's tensors. It can be read in whole rows only.
struct Gathered {
  // Where its values from `start` to `end` are.
  struct Range {
    int64_t start;
    int64_t end;
    std::shared_ptr<const Located> from;
    int64_t row;
  };

  std::vector<Range> ranges;

  void operator()(uint64_t offset, std::span<std::byte> bytes) const {
    const std::span values(reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float));
    const auto first = static_cast<int64_t>(offset / sizeof(float));
    for (const Range& range : ranges) {
      const int64_t start = std::max(first, range.start);
      const int64_t end = std::min(first + std::ssize(values), range.end);
      if (start >= end) continue;
      range.from->Decode(range.row + (start - range.start) / range.from->entry.width(),
                         values.subspan(start - first, end - start));
    }
  }
};

class TableModel final : public PackedModel {
 public:
  explicit TableModel(TensorIndex tensors) : tensors_(std::move(tensors)) {}

  const TensorIndex& tensors() const override { return tensors_; }
  std::optional<QuantizedLayer> Unpack(const std::string& /*layer*/) const override {
    return std::nullopt;
  }

 private:
  TensorIndex tensors_;
};

}  // namespace

std::unique_ptr<PackedModel> ReadBack(const TableFormat& format, const std::string& family,
                                      const Architecture& architecture, const FindEntry& find,
                                      bool has_mtp) {
  Architecture a = architecture;
  a.tied = false;
  std::vector<Unit> units = MainUnits(a);
  if (has_mtp) std::ranges::copy(MtpUnits(a), std::back_inserter(units));
  units.push_back({.span = Unit::kHead});
  std::map<std::string, Gathered> sources;
  for (const Unit& unit : units) {
    for (Entry& entry : format.Entries(family, a, unit)) {
      std::optional<StoredEntry> stored = find(entry);
      if (!stored && entry.sources[0].tensor == a.head()) continue;
      if (!stored) throw InputError("it lacks {}", entry.name);
      const int64_t width = entry.width();
      const auto own = std::make_shared<const Located>(
          std::move(entry), &format.FindEncoding(stored->encoding), std::move(stored->planes));
      for (size_t plane = 0; const uint64_t bytes : own->encoding->RowBytes(width)) {
        if (own->planes.at(plane++).type.bytes() != bytes * own->entry.rows())
          throw InputError("{} has another size than the source model implies", own->entry.name);
      }
      own->entry.ForEachRun(0, own->entry.rows(), [&](const Entry::Run& run, int64_t row) {
        sources[own->entry.sources[run.source].tensor].ranges.push_back(
            {run.first * width, (run.first + run.count) * width, own, row});
      });
    }
  }
  const TensorShapes shapes = ModelTensors(a);
  TensorIndex tensors;
  for (auto& [name, source] : sources) {
    StoredTensor& tensor = tensors[name];
    tensor.type = {"F32", shapes.at(name)};
    tensor.path = source.ranges.front().from->planes.front().path;
    tensor.decoder = std::make_shared<TensorDecoder>(std::move(source));
  }
  return std::make_unique<TableModel>(std::move(tensors));
}

}  // namespace quarry::table
