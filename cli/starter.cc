// The commands that help to write a recipe.

#include <print>

#include "base/error.h"
#include "base/text.h"
#include "cli/commands.h"
#include "coordinator/plan/layer_rules.h"
#include "coordinator/plan/planner.h"
#include "recipe/recipe.h"
#include "recipe/schema.h"
#include "stages/formats/format.h"

namespace quarry {
namespace {

// A line that begins with one # is a setting to turn on.
constexpr std::string_view kStarter =
    R"(## `quarry plan` shows what this comes to, and `quarry run` does it. Only `model` is required.
{}
quantize:
  scheme: {}  # One of {}.
  effort: 1  # Up to 3: more time for more quality.
  # skip: ["*.layers.0.*"]  # Layers to leave in float.
  # overrides: [{{layers: "*.o_proj", scheme: W8A16, optional: true}}]

calibration:
  data: {}  # A text, JSONL or Parquet file, hf://datasets/OWNER/NAME, or self.
  samples: {}
  tokens: {}

outputs:  # Any of {}.
  - format: {}
  # - format: gguf

## Each output is scored against the source, unless this is `eval: false`.
eval:
  samples: {}
  # gate: {{max_kl: 0.5}}  # Above this, the exit status is 3 and nothing is published.

# publish: my-org/{{model}}-{{scheme}}-{{name}}  # A private repository on the Hub.
)";

}  // namespace

int InitCommand(const Arguments& arguments) {
  const fs::path path = arguments.out.empty() ? "recipe.yaml" : arguments.out;
  if (fs::exists(fs::symlink_status(path)))
    throw InputError("{} exists already; name another file with --out", path.string());
  if (!fs::is_directory(fs::absolute(path).parent_path()))
    throw InputError("there is no folder {}", path.parent_path().string());
  const proto::Recipe bare = EvalRecipe(arguments.source, {}, {});
  const proto::Plan plan = MakePlan(bare, std::nullopt);
  const proto::Data& data = plan.recipe().calibration();
  WriteFile(path, std::format(kStarter, RecipeText(bare), plan.outputs(0).quantize().scheme(),
                              Join(SchemeNames()), data.data(), data.samples(), data.tokens(),
                              Join(FormatNames()), plan.outputs(0).format(),
                              plan.recipe().eval().samples()));
  std::println("{}", path.string());
  return 0;
}

int SchemaCommand(const Arguments& /*arguments*/) {
  std::println("{}", RecipeSchema({{"format", FormatNames()},
                                   {"method", MethodNames()},
                                   {"scheme", SchemeNames()},
                                   {"schemes", SchemeNames()}}));
  return 0;
}

}  // namespace quarry
