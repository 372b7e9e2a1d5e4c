#pragma once

#include <set>
#include <string>
#include <vector>

#include "model/checkpoint.h"
#include "stages/formats/format.h"

namespace quarry {

struct ResolvedOutput : OutputSpec {
  const Format* format = nullptr;
};

// Decides what each output does to each layer, and adds to `notes` what may come as a surprise.
// Unknown names, patterns that match nothing and sizes that do not fit are InputErrors. A target
// is left to budget.h.
std::vector<ResolvedOutput> ResolveOutputs(const proto::Recipe& recipe,
                                           const Checkpoint& checkpoint,
                                           std::set<std::string>& notes);
ResolvedOutput ResolveOutput(const proto::Recipe& recipe, const proto::Output& output,
                             const Checkpoint& checkpoint, std::set<std::string>& notes);

// Whether a folder of results needs that name for something other than an output.
bool IsReservedName(const std::string& name);

}  // namespace quarry
