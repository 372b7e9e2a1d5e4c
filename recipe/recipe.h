#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "proto/credentials.pb.h"
#include "proto/recipe.pb.h"
#include "proto/watch.pb.h"

namespace quarry {

// Reads a YAML recipe and applies `settings`, each KEY.PATH=VALUE. Paths come out absolute:
// relative to the recipe, or to the working folder for those in `settings`. A fault is an
// InputError that names the line or the setting.
proto::Recipe LoadRecipe(const fs::path& path, std::span<const std::string> settings);

// The recipe that scores these folders against a source. Keys of `settings` that are eval's may go
// without "eval.".
proto::Recipe EvalRecipe(const std::string& source, std::span<const std::string> folders,
                         std::span<const std::string> settings);

// Applies `settings` to a recipe that was loaded before.
proto::Recipe ChangeRecipe(const proto::Recipe& recipe, std::span<const std::string> settings);

// As YAML that loads to the same recipe.
std::string RecipeText(const proto::Recipe& recipe);

// Those of its values that name files or folders.
std::vector<std::string*> LocalPaths(proto::Recipe& recipe);

// The other files that users write, read by the same rules.
proto::Watch LoadWatch(const fs::path& path, std::span<const std::string> settings);
proto::Credentials LoadCredentials(const fs::path& path);

}  // namespace quarry
