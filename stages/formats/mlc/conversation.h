#pragma once

#include <nlohmann/json.hpp>

#include "model/config/config.h"
#include "model/tokenizer/vocabulary.h"
#include "proto/recipe.pb.h"

namespace quarry::mlc {

// The `conv_template` that the output names, or else the one that fits the model's chat template.
// An InputError if there is none.
nlohmann::ordered_json Conversation(const proto::Output& keys, const ModelConfig& config,
                                    const SideFiles& files, const Vocabulary& vocabulary);

}  // namespace quarry::mlc
