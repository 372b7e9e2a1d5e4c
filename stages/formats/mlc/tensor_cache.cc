#include "stages/formats/mlc/tensor_cache.h"

#include <format>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "model/cpu/narrow.h"

namespace quarry::mlc {
namespace {

using Json = nlohmann::ordered_json;
using table::Part;

constexpr const char* kIndexFile = "tensor-cache.json";
constexpr const char* kOlderIndexFile = "ndarray-cache.json";
// The reader widens such a tensor to its dtype, float32.
constexpr const char* kShortened = "f32-to-bf16";

// "X.weight" has "X.q_weight" and "X.q_scale".
std::string PlaneName(const table::Entry& entry, size_t plane) {
  return entry.name.substr(0, entry.name.rfind('.')) + (plane == 0 ? ".q_weight" : ".q_scale");
}

Json Record(const Part::Item& item, size_t plane, const Type& type) {
  const Part::Place& place = item.places[plane];
  Json record = {{"name", item.entry.name},
                 {"shape", item.entry.shape},
                 {"dtype", item.encoding == "F16" ? "float16" : "float32"},
                 {"format", item.encoding == "BF16" ? kShortened : "raw"},
                 {"nbytes", item.rows * place.row_bytes},
                 {"byteOffset", place.offset}};
  if (item.encoding != type.name) return record;
  record["name"] = PlaneName(item.entry, plane);
  record["shape"][1] = place.row_bytes / (plane == 1 && type.half ? 2 : 4);
  record["dtype"] = plane == 0 ? "uint32" : type.dtype();
  return record;
}

// As fp32.
StoredTensor Widened(const StoredTensor& bfloats) {
  const auto read = [bfloats](uint64_t offset, std::span<std::byte> bytes) {
    std::vector<uint16_t> bits(bytes.size() / sizeof(float));
    ReadBytes(bfloats, std::as_writable_bytes(std::span(bits)), offset / 2);
    Widen(Narrow::kBfloat, bits.data(), {reinterpret_cast<float*>(bytes.data()), bits.size()});
  };
  return {.type = {"U8", {2 * bfloats.type.elements()}},
          .path = bfloats.path,
          .decoder = std::make_shared<TensorDecoder>(read)};
}

}  // namespace

void WriteTensorCache(const std::vector<Part>& parts, const Type& type, JobContext& job) {
  Json shards = Json::array();
  uint64_t tensors = 0;
  uint64_t bytes = 0;
  int64_t weights = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string input = PartName("parts", i);
    const size_t first = shards.size();
    for (size_t file = 0; file < parts[i].sizes.size(); ++file) {
      const std::string name = std::format("params_shard_{}.bin", shards.size());
      job.Keep(name, input, Part::FileName(file));
      shards.push_back({{"dataPath", name},
                        {"format", "raw-shard"},
                        {"nbytes", parts[i].sizes[file]},
                        {"records", Json::array()},
                        {"md5sum", ReadFile(job.Input(input, Part::SumName(file)))}});
    }
    for (const Part::Item& item : parts[i].items) {
      weights += item.rows * item.entry.width();
      for (size_t plane = 0; plane < item.places.size(); ++plane) {
        shards[first + item.places[plane].file]["records"].push_back(Record(item, plane, type));
        ++tensors;
        bytes += item.rows * item.places[plane].row_bytes * (item.encoding == "BF16" ? 2 : 1);
      }
    }
  }
  const Json index = {
      {"metadata",
       {{"ParamSize", tensors},
        {"ParamBytes", bytes},
        {"BitsPerParam", 8 * static_cast<double>(bytes) / static_cast<double>(weights)}}},
      {"records", shards}};
  // Releases of MLC differ on the name.
  for (const char* name : {kIndexFile, kOlderIndexFile})
    WriteFile(job.Output(name), index.dump(2) + "\n");
}

table::FindEntry ReadTensorCache(const Files& files, const Type& type) {
  const auto path = [&](const std::string& name) {
    if (!files.contains(name)) throw InputError("it lacks {}", name);
    return files.at(name);
  };
  const Json index = Json::parse(
      ReadFile(path(files.contains(kOlderIndexFile) && !files.contains(kIndexFile) ? kOlderIndexFile
                                                                                   : kIndexFile)));
  std::map<std::string, table::StoredEntry> records;
  for (const Json& shard : index.at("records")) {
    for (const Json& record : shard.at("records")) {
      const bool half = record.at("dtype") == "float16";
      // MLC gives every tensor that format, which only changes fp32.
      const bool shortened = record.at("dtype") == "float32" && record.at("format") == kShortened;
      records[record.at("name")] = {half        ? "F16"
                                    : shortened ? "BF16"
                                                : "F32",
                                    {{{"U8", {record.at("nbytes").get<int64_t>()}},
                                      path(shard.at("dataPath")),
                                      record.at("byteOffset")}}};
    }
  }
  return [records = std::move(records),
          &type](const table::Entry& entry) -> std::optional<table::StoredEntry> {
    if (records.contains(entry.name)) return records.at(entry.name);
    const auto codes = records.find(PlaneName(entry, 0));
    const auto scales = records.find(PlaneName(entry, 1));
    if (codes == records.end() || scales == records.end() || type.bits == 0) return std::nullopt;
    const auto& [encoding, planes] = scales->second;
    return table::StoredEntry{
        std::string(type.name),
        {codes->second.planes[0], encoding == "BF16" ? Widened(planes[0]) : planes[0]}};
  };
}

}  // namespace quarry::mlc
