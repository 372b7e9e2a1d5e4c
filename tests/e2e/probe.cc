// probe tokens TOKENIZER_JSON TEXTS_JSON   prints each text's ids, after the tokenizer's prefix
// probe chats CASES_JSON                   prints the text or the error of each {files, messages}
// probe files CASES_JSON                   prints the data files or the error of each query
// probe logits MODEL_FOLDER IDS OUT        writes "logits", and "draft" from any MTP head

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "hub/dataset_layout.h"
#include "model/chat_template.h"
#include "model/checkpoint.h"
#include "model/decoder.h"
#include "model/ends.h"
#include "model/tensor_io.h"
#include "model/tokenizer/tokenizer.h"

namespace quarry {
namespace {

void PrintTokens(const fs::path& tokenizer_file, const fs::path& texts) {
  const Tokenizer tokenizer(ReadFile(tokenizer_file));
  nlohmann::json all;
  for (const nlohmann::json& text : nlohmann::json::parse(ReadFile(texts))) {
    std::vector<int32_t> ids = tokenizer.Encode(text.get<std::string>());
    ids.insert(ids.begin(), tokenizer.prefix().begin(), tokenizer.prefix().end());
    all.push_back(ids);
  }
  std::cout << all;
}

void PrintChats(const fs::path& cases) {
  nlohmann::json all;
  for (auto& one : nlohmann::ordered_json::parse(ReadFile(cases))) {
    try {
      all.push_back(ChatTemplate(one["files"]).Render(one["messages"], one["tools"]).text);
    } catch (const jinja::Refusal& error) {
      all.push_back({{"refused", error.what()}});
    } catch (const InputError& error) {
      all.push_back({{"error", error.what()}});
    }
  }
  std::cout << all.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void PrintFiles(const fs::path& cases) {
  nlohmann::json all;
  for (const nlohmann::json& one : nlohmann::json::parse(ReadFile(cases))) {
    try {
      all.push_back(FindDataFiles(
          {"org/set", one["names"], one.value("card", "")},
          {one.value("path", ""), one.value("config", ""), one.value("split", ""), {"train"}}));
    } catch (const InputError& error) {
      all.push_back({{"error", error.what()}});
    }
  }
  std::cout << all;
}

void WriteLogits(const fs::path& model, const fs::path& ids_file, const fs::path& out) {
  const Checkpoint checkpoint = OpenCheckpoint(
      {.names = {"config.json", "model.safetensors"},
       .read_file = [&](const std::string& name) { return ReadFile(model / name); },
       .read_header = [&](const std::string& name) { return ReadSafetensorsIndex(model / name); }});
  const Architecture& a = checkpoint.config.architecture;
  const TensorLoader load = [&](const std::string& name) {
    return LoadTensor(checkpoint.tensors.at(name)).to(at::kFloat);
  };
  const at::Tensor ids = LoadTensor(OpenTensorFile(ids_file));
  const StoredTensor& embedding = checkpoint.tensors.at(a.embedding());
  const auto logits = [&](const at::Tensor& x, const std::string& norm) {
    return Logits(a, RmsNorm(a, load, norm)(x), load(a.head())).unflatten(0, ids.sizes());
  };
  const at::Tensor x =
      Decoder(a, MainUnits(a), load, CpuOps(), at::kFloat).Forward(Embed(a, embedding, ids));
  std::map<std::string, at::Tensor> tensors = {{"logits", logits(x, a.final_norm())}};
  if (a.has_mtp()) {
    const at::Tensor joined = MtpInput(a, embedding, load)(ids, x);
    tensors["draft"] =
        logits(Decoder(a, MtpUnits(a), load, CpuOps(), at::kFloat).Forward(joined), kMtpFinalNorm);
  }
  SaveTensors(out, tensors);
}

}  // namespace
}  // namespace quarry

int main(int argc, char** argv) {
  try {
    if (argc == 4 && std::string_view(argv[1]) == "tokens") {
      quarry::PrintTokens(argv[2], argv[3]);
    } else if (argc == 3 && std::string_view(argv[1]) == "chats") {
      quarry::PrintChats(argv[2]);
    } else if (argc == 3 && std::string_view(argv[1]) == "files") {
      quarry::PrintFiles(argv[2]);
    } else if (argc == 5 && std::string_view(argv[1]) == "logits") {
      quarry::WriteLogits(argv[2], argv[3], argv[4]);
    } else {
      return 2;
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
