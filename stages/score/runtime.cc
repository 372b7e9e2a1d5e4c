#include "stages/score/runtime.h"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <set>

// The library is loaded at run time.
#define ORT_API_MANUAL_INIT
#include <onnxruntime/core/session/onnxruntime_cxx_api.h>

#include "base/error.h"
#include "base/text.h"
#include "stages/formats/onnx/files.h"

namespace quarry {
namespace {

using namespace onnx_export;

constexpr const char* kAdvice =
    "set QUARRY_ONNXRUNTIME to a libonnxruntime.so of version 1.30 or later";

fs::path FindLibrary() {
  if (const auto named = GetEnv("QUARRY_ONNXRUNTIME")) return ExpandHome(*named);
  fs::path own = fs::read_symlink("/proc/self/exe").parent_path() / "../lib/libonnxruntime.so";
  if (!fs::exists(own)) throw NoRuntime(std::format("the worker has no ONNX Runtime; {}", kAdvice));
  return own;
}

[[noreturn]] void ThrowTooOld(std::string_view version) {
  throw NoRuntime(std::format("ONNX Runtime {} is too old for it; {}", version, kAdvice));
}

// Returns its version.
std::string Load(const fs::path& library) {
  // Its makers' builds report on their use unless told not to.
  setenv("ORT_DISABLE_TELEMETRY", "1", /*replace=*/1);
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = handle == nullptr ? nullptr : dlsym(handle, "OrtGetApiBase");
  if (entry == nullptr) throw InputError("cannot load ONNX Runtime: {}; {}", dlerror(), kAdvice);
  const OrtApiBase& base = *reinterpret_cast<decltype(&OrtGetApiBase)>(entry)();
  const OrtApi* api = base.GetApi(ORT_API_VERSION);
  if (api == nullptr) ThrowTooOld(base.GetVersionString());
  Ort::InitApi(api);
  return base.GetVersionString();
}

// The runtime has no type of error for memory.
void ThrowIfOutOfMemory(const Ort::Exception& error) {
  const std::string message = Lower(error.what());
  for (const char* sign : {"bad_alloc", "allocate memory", "allocation fail"}) {
    if (message.contains(sign)) throw std::bad_alloc();
  }
}

// For the first tokens of one sample: states are empty or zero.
at::Tensor MakeInput(const onnx::ValueInfoProto& input, const at::Tensor& ids, int64_t head_width) {
  const auto& dims = input.type().tensor_type().shape().dim();
  if (input.name() == "input_ids") return ids;
  if (input.name() == "attention_mask") return at::ones_like(ids);
  if (input.name() == "position_ids") {
    return at::arange(ids.numel())
        .repeat(dims.size() == 3 ? std::vector<int64_t>{3, 1, 1} : std::vector<int64_t>{1, 1});
  }
  std::vector<int64_t> shape;
  for (const auto& dim : dims) shape.push_back(shape.empty() ? 1 : dim.dim_value());
  // The Python builder leaves this one open.
  if (shape.size() == 4 && shape[3] == 0) shape[3] = head_width;
  return at::zeros(shape);
}

// Moves the head's nodes into a model of their own, whose input becomes the only output of `body`.
onnx::ModelProto CutHead(onnx::ModelProto& body) {
  const auto in_head = [](const onnx::NodeProto& node) {
    return node.name().starts_with("/lm_head/");
  };
  onnx::ModelProto head = body;
  onnx::GraphProto& own = *head.mutable_graph();
  own.clear_node();
  own.clear_input();
  own.clear_output();
  own.clear_initializer();
  onnx::GraphProto& rest = *body.mutable_graph();
  std::set<std::string> read;
  for (const onnx::NodeProto& node : rest.node()) {
    if (in_head(node)) read.insert(node.input().begin(), node.input().end());
  }
  // An input or output that is left out has no name.
  read.erase("");
  const auto is_read = [&](const std::string& value) { return read.contains(value); };
  for (const onnx::TensorProto& tensor : rest.initializer()) {
    if (is_read(tensor.name())) *own.add_initializer() = tensor;
  }
  for (const onnx::NodeProto& node : rest.node()) {
    const auto value = std::ranges::find_if(node.output(), is_read);
    if (in_head(node) || (node.op_type() == "Constant" && value != node.output().end())) {
      *own.add_node() = node;
    } else if (value != node.output().end()) {
      onnx::ValueInfoProto& input = *own.add_input();
      input.set_name(*value);
      input.mutable_type()->mutable_tensor_type()->set_elem_type(kFp32);
    }
  }
  if (own.input_size() != 1) throw std::runtime_error("the graph's head reads no single value");
  *own.add_output() = rest.output(0);
  *rest.mutable_output() = own.input();
  auto& nodes = *rest.mutable_node();
  nodes.erase(std::remove_if(nodes.begin(), nodes.end(), in_head), nodes.end());
  return head;
}

// A model with one output, in fp32.
class Part {
 public:
  Part(const Ort::Env& environment, const onnx::ModelProto& model, const fs::path& data_folder)
      : inputs_(model.graph().input().begin(), model.graph().input().end()),
        output_(model.graph().output(0).name()) {
    Ort::SessionOptions options;
    options.AddConfigEntry("session.model_external_initializers_file_folder_path",
                           data_folder.c_str());
    // Its threads and the scoring's take turns.
    options.AddConfigEntry("session.force_spinning_stop", "1");
    options.SetIntraOpNumThreads(at::get_num_threads());
    options.DisableCpuMemArena();
    const std::string bytes = model.SerializeAsString();
    session_ = Ort::Session(environment, bytes.data(), bytes.size(), options);
  }

  const std::vector<onnx::ValueInfoProto>& inputs() const { return inputs_; }

  // Writes to `into` if that is defined. Otherwise the result is valid until the next call.
  at::Tensor Run(const std::vector<at::Tensor>& tensors, const at::Tensor& into = {}) {
    const Ort::MemoryInfo memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeCPU);
    std::vector<const char*> names;
    std::vector<Ort::Value> values;
    for (const at::Tensor& own : tensors) {
      const onnx::ValueInfoProto& input = inputs_.at(names.size());
      names.push_back(input.name().c_str());
      values.push_back(Ort::Value::CreateTensor(
          memory, own.data_ptr(), own.nbytes(), own.sizes().data(), own.dim(),
          static_cast<ONNXTensorElementDataType>(input.type().tensor_type().elem_type())));
    }
    const char* output = output_.c_str();
    result_ = Ort::Value(nullptr);
    if (into.defined()) {
      result_ = Ort::Value::CreateTensor(memory, into.data_ptr<float>(), into.numel(),
                                         into.sizes().data(), into.dim());
    }
    try {
      session_.Run(Ort::RunOptions(), names.data(), values.data(), names.size(), &output, &result_,
                   1);
    } catch (const Ort::Exception& error) {
      ThrowIfOutOfMemory(error);
      throw;
    }
    return at::from_blob(result_.GetTensorMutableRawData(),
                         result_.GetTensorTypeAndShapeInfo().GetShape());
  }

 private:
  std::vector<onnx::ValueInfoProto> inputs_;
  std::string output_;
  Ort::Session session_{nullptr};
  Ort::Value result_{nullptr};
};

}  // namespace

struct OnnxSession::State {
  std::string version;
  int64_t head_width;
  Ort::Env environment{ORT_LOGGING_LEVEL_FATAL};
  std::unique_ptr<Part> body;
  std::unique_ptr<Part> head;
  at::Tensor hidden;
};

OnnxSession::OnnxSession(const Files& folder, int64_t head_width)
    : state_(std::make_unique<State>(Load(FindLibrary()), head_width)) {
  // In the store, files go by their digests.
  const fs::path& data = folder.at(kModelDataFile);
  onnx::ModelProto body = ReadModel(folder.at(kModelFile));
  for (onnx::TensorProto& tensor : *body.mutable_graph()->mutable_initializer()) {
    if (tensor.data_location() != onnx::TensorProto::EXTERNAL) continue;
    Place place = PlaceOf(tensor);
    place.file = data.filename();
    SetPlace(place, tensor);
  }
  const onnx::ModelProto head = CutHead(body);
  try {
    state_->body = std::make_unique<Part>(state_->environment, body, data.parent_path());
    state_->head = std::make_unique<Part>(state_->environment, head, data.parent_path());
  } catch (const Ort::Exception& error) {
    ThrowIfOutOfMemory(error);
    if (strverscmp(version().c_str(), "1.30") < 0) ThrowTooOld(version());
    throw;
  }
}

OnnxSession::~OnnxSession() = default;

const std::string& OnnxSession::version() const { return state_->version; }

void OnnxSession::Read(const at::Tensor& ids) {
  std::vector<at::Tensor> tensors;
  for (const onnx::ValueInfoProto& input : state_->body->inputs()) {
    tensors.push_back(MakeInput(input, ids.to(at::kLong).view({1, -1}), state_->head_width));
  }
  state_->hidden = state_->body->Run(tensors);
}

void OnnxSession::Logits(int64_t first, const at::Tensor& logits) {
  state_->head->Run({state_->hidden.narrow(1, first, logits.size(0))}, logits.unsqueeze(0));
}

}  // namespace quarry
