#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/file.h"
#include "proto/plan.pb.h"
#include "proto/recipe.pb.h"

namespace quarry {

// By job key.
using JobResults = std::map<std::string, proto::JobResult>;

// Turns a recipe into jobs. Every fault that shows in the model's config and tensor headers is an
// InputError. Threads may call it at once.
//
// `home` is the state folder, which remembers the digests of local files. Without it no weights
// are read, and the plan is a preview whose keys must not be run. `results` are those that an
// earlier plan of the recipe awaited.
proto::Plan MakePlan(const proto::Recipe& recipe, const std::optional<fs::path>& home,
                     const JobResults& results = {});

// Whether this build has the stages, methods and formats of a stored plan, in their versions.
bool IsCurrent(const proto::Plan& plan);

}  // namespace quarry
