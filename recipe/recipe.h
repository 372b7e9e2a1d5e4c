#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "proto/recipe.pb.h"

namespace quarry {

// Reads a YAML recipe and applies `settings`, each KEY.PATH=VALUE. Paths come out absolute:
// relative to the recipe, or to the working folder for those in `settings`. A fault is an
// InputError that names the line or the setting.
proto::Recipe LoadRecipe(const fs::path& path, std::span<const std::string> settings);

// Applies `settings` to a recipe that was loaded before.
proto::Recipe ChangeRecipe(const proto::Recipe& recipe, std::span<const std::string> settings);

// Those of its values that name files or folders.
std::vector<std::string*> LocalPaths(proto::Recipe& recipe);

}  // namespace quarry
