// What llama.cpp makes of a file:
// llama_probe tokens GGUF TEXTS_JSON      prints each text's ids
// llama_probe logits GGUF IDS_JSON OUT    writes every position's logits as raw floats

#include <llama-cpp.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/file.h"

namespace quarry {
namespace {

using nlohmann::json;

void PrintTokens(const llama_model* model, const json& texts) {
  json all;
  for (const std::string text : texts) {
    std::vector<llama_token> ids(3 * text.size() + 8);
    ids.resize(llama_tokenize(llama_model_get_vocab(model), text.data(),
                              static_cast<int>(text.size()), ids.data(),
                              static_cast<int>(ids.size()), /*add_special=*/true,
                              /*parse_special=*/true));
    all.push_back(ids);
  }
  std::cout << all;
}

void WriteLogits(llama_model* model, std::vector<llama_token> ids, const fs::path& out) {
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = ids.size();
  settings.n_threads = settings.n_threads_batch = 1;
  settings.type_k = settings.type_v = GGML_TYPE_F32;
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  const llama_context_ptr context(llama_init_from_model(model, settings));
  llama_batch batch = llama_batch_get_one(ids.data(), static_cast<int>(ids.size()));
  std::vector<int8_t> wanted(ids.size(), 1);
  batch.logits = wanted.data();
  if (!context || llama_decode(context.get(), batch) != 0) throw std::runtime_error("cannot run");
  const size_t count = ids.size() * llama_vocab_n_tokens(llama_model_get_vocab(model));
  File::Create(out).Write(0, std::as_bytes(std::span(llama_get_logits(context.get()), count)));
}

}  // namespace
}  // namespace quarry

int main(int argc, char** argv) {
  try {
    if (argc < 4) throw std::runtime_error("too few arguments");
    const llama_model_ptr model(llama_model_load_from_file(argv[2], llama_model_default_params()));
    if (!model) throw std::runtime_error("cannot load");
    const auto given = nlohmann::json::parse(quarry::ReadFile(argv[3]));
    if (std::string_view(argv[1]) == "logits" && argc == 5) {
      quarry::WriteLogits(model.get(), given, argv[4]);
    } else {
      quarry::PrintTokens(model.get(), given);
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
