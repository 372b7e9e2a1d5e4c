#include <nlohmann/json.hpp>
#include <set>

#include "stages/formats/onnx/files.h"
#include "stages/stages.h"

namespace quarry {
namespace {

using namespace onnx_export;

// Adds a part's nodes, inputs and outputs to `graph`, and its weights to the end of `data`.
void Append(const Files& files, onnx::GraphProto& graph, const File& data) {
  onnx::GraphProto part = ReadModel(files.at(kModelFile)).graph();
  const uint64_t start = PageAligned(data.size());
  for (onnx::TensorProto& tensor : *part.mutable_initializer()) {
    Place place = PlaceOf(tensor);
    place.offset += start;
    SetPlace(place, tensor);
  }
  graph.MergeFrom(part);
  data.WriteFrom(start, File::Open(files.at(kModelDataFile)));
  data.StartWriteback();
}

// Puts each node after those that it reads, and keeps one of each constant.
void SortNodes(onnx::GraphProto& graph, int first) {
  google::protobuf::RepeatedPtrField<onnx::NodeProto> nodes;
  nodes.Swap(graph.mutable_node());
  std::map<std::string, const onnx::NodeProto*> makers;
  for (const onnx::NodeProto& node : nodes) {
    for (const std::string& output : node.output()) makers[output] = &node;
  }
  makers.erase("");

  std::set<std::string> placed;
  const std::function<void(const onnx::NodeProto&)> place = [&](const onnx::NodeProto& node) {
    if (!placed.insert(node.name()).second) return;
    for (const std::string& input : node.input()) {
      if (makers.contains(input)) place(*makers.at(input));
    }
    *graph.add_node() = node;
  };
  // Beginning with the first block keeps the recursion shallow.
  for (int i = 0; i < nodes.size(); ++i) place(nodes[(first + i) % nodes.size()]);
}

}  // namespace

void RunJoinOnnx(JobContext& job) {
  onnx::GraphProto graph;
  const File data = File::Create(job.Output(kModelDataFile));
  // First, where the MTP head expects its weights.
  Append(job.AllOf("ends"), graph, data);
  const int first_block = graph.node_size();
  const size_t blocks = job.Parts("blocks", kModelFile).size();
  for (size_t i = 0; i < blocks; ++i) {
    job.ReportProgress(static_cast<double>(i) / blocks, std::nullopt);
    Append(job.AllOf(PartName("blocks", i)), graph, data);
  }
  SortNodes(graph, first_block);
  WriteModel(job.Output(kModelFile), std::move(graph));

  nlohmann::json config;
  for (const char* input : {"config", "mtp"}) {
    if (!job.HasInput(input)) continue;
    for (const auto& [name, path] : job.AllOf(input)) {
      if (name == kConfigFile) {
        config.merge_patch(nlohmann::json::parse(ReadFile(path)));
      } else {
        fs::copy_file(path, job.Output(name));
      }
    }
  }
  WriteFile(job.Output(kConfigFile), config.dump(2) + "\n");
}

}  // namespace quarry
