#pragma once

#include "model/config/config.h"
#include "proto/recipe.pb.h"
#include "stages/formats/gguf/header.h"

namespace quarry::gguf {

// An InputError unless llama.cpp would compute what the source does.
void CheckModel(const ModelConfig& config);

bool RunsWindows(const ModelConfig& config);
bool HasMtp(const proto::Output& keys, const Architecture& architecture);

// For a model that passes CheckModel.
void SetModelKeys(const proto::Output& keys, const ModelConfig& config, Header& header);

}  // namespace quarry::gguf
