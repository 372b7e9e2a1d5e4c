#pragma once

#include "base/file.h"
#include "proto/plan.pb.h"
#include "proto/recipe.pb.h"

namespace quarry {

// Turns a recipe into jobs, from the model's config and tensor headers alone. Every fault that can
// be known by then is an InputError. `home` is the state folder, which remembers the digests of
// local files. Threads may call it at once.
proto::Plan MakePlan(const proto::Recipe& recipe, const fs::path& home);

}  // namespace quarry
