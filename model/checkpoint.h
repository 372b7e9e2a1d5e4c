#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "model/config/config.h"
#include "model/safetensors.h"

namespace quarry {

// A model folder, wherever it lies.
struct ModelFolder {
  // For messages.
  std::string location;
  // Sorted file names.
  std::vector<std::string> names;
  std::function<std::string(const std::string& name)> read_file;
  std::function<TensorIndex(const std::string& name)> read_header;

  bool Has(const std::string& name) const;
};

// The tensors of model.safetensors, or of the shards that its index names.
TensorIndex ReadTensorIndex(const ModelFolder& folder);

struct ChatSetup;

struct Checkpoint {
  ModelConfig config;
  // As ViewSource shows them.
  TensorIndex tensors;
  ModelFolder folder;
  // Filled by ChatSetupOf, so a Checkpoint is for one thread.
  mutable std::shared_ptr<const ChatSetup> chat_setup;
};

// An InputError unless the tensors are those that the config describes.
Checkpoint OpenCheckpoint(const ModelFolder& folder);

// Whether an output carries this file over: tokenizers, templates and configs, but no weights.
bool IsSideFile(const std::string& name);

}  // namespace quarry
