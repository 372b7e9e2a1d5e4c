#include "coordinator/publish/card.h"

#include <yaml-cpp/yaml.h>

#include <format>

#include "base/file.h"
#include "base/text.h"
#include "coordinator/report.h"

namespace quarry {
namespace {

// So that Markdown shows it as it is, on one line.
std::string Plain(std::string_view text) {
  std::string plain;
  for (const char letter : text) {
    if (std::string_view("\\`*_[]<>|&#!~$").contains(letter)) plain += '\\';
    plain += letter == '\n' || letter == '\r' ? ' ' : letter;
  }
  return plain;
}

YAML::Node Metadata(const proto::PublishTask& task, const proto::FinishedOutput& output) {
  YAML::Node keys = YAML::Load(task.inherited());
  if (task.has_base()) {
    keys["base_model"] = task.base().id();
    keys["base_model_relation"] = "quantized";
    // A relative link may name a file that the output lacks.
    const auto link = std::as_const(keys)["license_link"].as<std::string>("");
    if (!link.empty() && !link.contains("://") && !output.files().contains(link))
      keys.remove("license_link");
  }
  const std::map<std::string, std::string> libraries = {
      {"onnx", "onnxruntime-genai"}, {"gguf", "gguf"}, {"mlc", "mlc-llm"}};
  keys["library_name"] =
      libraries.contains(output.format()) ? libraries.at(output.format()) : "transformers";
  keys["pipeline_tag"] = "text-generation";
  keys["tags"] = std::vector<std::string>{"quarry", output.format(), task.scheme()};
  return keys;
}

std::string Describe(const proto::Data& data) {
  std::vector<std::string> names;
  if (data.has_data()) names.push_back(data.data());
  for (const proto::DataSource& source : data.sources()) names.push_back(source.data());
  for (std::string& name : names) name = name == "self" ? "the source's own text" : Plain(name);
  return std::format("{} samples of {} tokens from {}", data.samples(), data.tokens(), Join(names));
}

std::string Facts(const proto::PublishTask& task, const proto::FinishedOutput& output) {
  const proto::Recipe& recipe = task.recipe();
  std::string table = "| | |\n|---|---|\n";
  const auto row = [&](std::string_view name, const std::string& value) {
    table += std::format("| {} | {} |\n", name, value);
  };
  row("Base model",
      Plain(task.has_base() ? task.base().id() : fs::path(recipe.model()).filename().string()));
  if (task.has_base()) row("Revision", task.base().commit());
  const YAML::Node inherited = YAML::Load(task.inherited());
  const char* key = inherited.IsMap() && inherited["license_name"] ? "license_name" : "license";
  const bool is_stated = inherited.IsMap() && inherited[key] && inherited[key].IsScalar();
  row("Licence", is_stated ? Plain(inherited[key].Scalar()) + ", as the base model's"
                           : "That of the base model");
  row("Format", Plain(output.format()));
  const proto::Quantize& settings = recipe.quantize();
  const bool has_rules = settings.has_skip() || settings.has_overrides();
  row("Scheme",
      Plain(task.scheme()) + (has_rules ? ", except where the recipe says otherwise" : ""));
  if (settings.has_method()) row("Method", settings.method());
  row("Size", FormatBytes(OutputBytes(output)));
  return table;
}

}  // namespace

std::string ModelCard(const proto::PublishTask& task, const proto::FinishedOutput& output) {
  YAML::Emitter metadata;
  // Unquoted, Norwegian's code would be read as false.
  metadata << YAML::DoubleQuoted << Metadata(task, output);
  std::string scores = "| | This model | The base model |\n|---|---|---|\n";
  for (const ScoreLine& line : ScoreLines(output))
    scores += std::format("| {} | {} | {} |\n", Plain(line.measure), line.output, line.source);
  const proto::Publish& target = task.target();
  const std::string name = fs::path(target.repo()).filename();
  return std::format(R"(---
{}
---

# {}

{}
## Scores

On {}. KL is the divergence of this model's next-token probabilities from the base model's, in nats.

{}
## Use

```sh
hf download {}{} --local-dir {}
```

{}
## How it was made

`quarry run {}` makes it again. `{}` has every score, and `{}` what happened.
)",
                     metadata.c_str(), Plain(name), Facts(task, output),
                     Describe(task.recipe().eval()), scores, target.repo(),
                     target.branch() == "main" ? "" : " --revision " + target.branch(), name,
                     task.usage(), kRecipeFile, kReportFile, kLogFolder);
}

}  // namespace quarry
