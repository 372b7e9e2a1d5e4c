#include "stages/formats/format.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "stages/formats/auto_round/auto_round.h"
#include "stages/formats/awq/awq.h"
#include "stages/formats/compressed_tensors/compressed_tensors.h"
#include "stages/formats/gptq/gptq.h"
#include "stages/formats/onnx/onnx.h"

namespace quarry {

const Format& FindFormat(std::string_view name) {
  const std::array formats = {&AutoRoundFormat(), &GptqFormat(), &AwqFormat(),
                              &CompressedTensorsFormat(), &OnnxFormat()};
  std::vector<std::string> names(formats.size());
  std::ranges::transform(formats, names.begin(), &Format::name);
  return **std::ranges::find(formats, Choose("output format", name, names), &Format::name);
}

}  // namespace quarry
