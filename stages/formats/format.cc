#include "stages/formats/format.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/error.h"
#include "base/text.h"
#include "stages/formats/auto_round/auto_round.h"
#include "stages/formats/awq/awq.h"
#include "stages/formats/compressed_tensors/compressed_tensors.h"
#include "stages/formats/gguf/gguf.h"
#include "stages/formats/gptq/gptq.h"
#include "stages/formats/mlc/mlc.h"
#include "stages/formats/onnx/onnx.h"

namespace quarry {

std::vector<const Format*> AllFormats() {
  return {&AutoRoundFormat(), &GptqFormat(), &AwqFormat(), &CompressedTensorsFormat(),
          &OnnxFormat(),      &GgufFormat(), &MlcFormat()};
}

std::vector<std::string> FormatNames() {
  return AllFormats() | std::views::transform(&Format::name) |
         std::ranges::to<std::vector<std::string>>();
}

const Format& FindFormat(std::string_view name) {
  const auto formats = AllFormats();
  return **std::ranges::find(formats, Choose("output format", name, FormatNames()), &Format::name);
}

std::pair<const Format*, FoundFolder> RecognizeFolder(const ModelFolder& folder,
                                                      std::set<std::string>& notes) {
  const std::vector<std::string> known = FormatNames();
  try {
    for (const Format* format : AllFormats()) {
      if (const auto found = format->Recognize(folder, notes)) return {format, *found};
    }
    if (folder.Has("config.json")) {
      const nlohmann::json::json_pointer key("/quantization_config/quant_method");
      const std::string method =
          nlohmann::json::parse(folder.read_file("config.json")).value(key, "");
      if (!method.empty())
        throw InputError("its quant_method is '{}', and Quarry reads only {}", method, Join(known));
    }
  } catch (const nlohmann::json::exception& error) {
    throw InputError("{} has a config that cannot be read: {}", folder.location, error.what());
  } catch (const InputError& error) {
    throw InputError("{} cannot be scored: {}", folder.location, error.what());
  }
  throw InputError("{} is not a quantized model of a kind that Quarry writes: {}", folder.location,
                   Join(known));
}

void CheckKeys(const Format& format, const proto::Output& keys) {
  std::vector<const google::protobuf::FieldDescriptor*> given;
  proto::Output::GetReflection()->ListFields(keys, &given);
  for (const google::protobuf::FieldDescriptor* field : given) {
    const auto takes = [&](const Format& one) {
      return std::ranges::count(one.keys(), field->name()) > 0;
    };
    if (field->number() <= proto::Output::kQuantizeFieldNumber || takes(format)) continue;
    std::vector<std::string> takers;
    for (const Format* other : AllFormats()) {
      if (takes(*other)) takers.emplace_back(other->name());
    }
    throw InputError("format {} takes no key '{}', which is for format {}; remove it",
                     format.name(), std::string(field->name()), Join(takers, " or "));
  }
}

}  // namespace quarry
