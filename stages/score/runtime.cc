#include "stages/score/runtime.h"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <dlfcn.h>

#include <cstring>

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
    if (message.find(sign) != std::string::npos) throw std::bad_alloc();
  }
}

// For the first tokens of one sample: states are empty or zero.
at::Tensor MakeInput(const onnx::ValueInfoProto& input, const at::Tensor& ids) {
  const auto& dims = input.type().tensor_type().shape().dim();
  if (input.name() == "input_ids") return ids;
  if (input.name() == "attention_mask") return at::ones_like(ids);
  if (input.name() == "position_ids") {
    return at::arange(ids.numel())
        .repeat(dims.size() == 3 ? std::vector<int64_t>{3, 1, 1} : std::vector<int64_t>{1, 1});
  }
  std::vector<int64_t> shape;
  for (const auto& dim : dims) shape.push_back(shape.empty() ? 1 : dim.dim_value());
  return at::zeros(shape);
}

}  // namespace

struct OnnxSession::State {
  std::string version;
  Ort::Env environment{ORT_LOGGING_LEVEL_FATAL};
  Ort::Session session{nullptr};
  onnx::ModelProto model;
  std::vector<Ort::Value> outputs;
};

OnnxSession::OnnxSession(const Files& folder)
    : state_(std::make_unique<State>(Load(FindLibrary()))) {
  // In the store, files go by their digests.
  const fs::path& data = folder.at(kModelDataFile);
  state_->model = ReadModel(folder.at(kModelFile));
  for (onnx::TensorProto& tensor : *state_->model.mutable_graph()->mutable_initializer()) {
    Place place = PlaceOf(tensor);
    place.file = data.filename();
    SetPlace(place, tensor);
  }
  Ort::SessionOptions options;
  options.AddConfigEntry("session.model_external_initializers_file_folder_path",
                         data.parent_path().c_str());
  // Its threads and the scoring's take turns.
  options.AddConfigEntry("session.force_spinning_stop", "1");
  options.SetIntraOpNumThreads(at::get_num_threads());
  options.DisableCpuMemArena();
  const std::string bytes = state_->model.SerializeAsString();
  try {
    state_->session = Ort::Session(state_->environment, bytes.data(), bytes.size(), options);
  } catch (const Ort::Exception& error) {
    ThrowIfOutOfMemory(error);
    if (strverscmp(version().c_str(), "1.30") < 0) ThrowTooOld(version());
    throw;
  }
}

OnnxSession::~OnnxSession() = default;

const std::string& OnnxSession::version() const { return state_->version; }

at::Tensor OnnxSession::Logits(const at::Tensor& ids) {
  const Ort::MemoryInfo memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeCPU);
  std::vector<const char*> names;
  std::vector<at::Tensor> tensors;
  std::vector<Ort::Value> values;
  for (const onnx::ValueInfoProto& input : state_->model.graph().input()) {
    names.push_back(input.name().c_str());
    const at::Tensor& own = tensors.emplace_back(MakeInput(input, ids.to(at::kLong).view({1, -1})));
    values.push_back(Ort::Value::CreateTensor(
        memory, own.data_ptr(), own.nbytes(), own.sizes().data(), own.dim(),
        static_cast<ONNXTensorElementDataType>(input.type().tensor_type().elem_type())));
  }
  const char* output = "logits";
  state_->outputs.clear();
  try {
    state_->outputs = state_->session.Run(Ort::RunOptions(), names.data(), values.data(),
                                          names.size(), &output, 1);
  } catch (const Ort::Exception& error) {
    ThrowIfOutOfMemory(error);
    throw;
  }
  Ort::Value& logits = state_->outputs.front();
  return at::from_blob(logits.GetTensorMutableRawData(),
                       logits.GetTensorTypeAndShapeInfo().GetShape())[0];
}

}  // namespace quarry
