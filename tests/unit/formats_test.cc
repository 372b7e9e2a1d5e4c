#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "model/checkpoint.h"
#include "stages/formats/gptq_layout.h"
#include "stages/formats/shards.h"

namespace quarry {
namespace {

using testing::Each;
using testing::ElementsAre;

QuantizedLayer RandomLayer(int64_t outputs, int64_t inputs, int64_t groups, int bits) {
  std::mt19937 random(bits);
  QuantizedLayer layer{outputs, inputs};
  for (int64_t i = 0; i < outputs * inputs; ++i) layer.codes.push_back(random() % (1 << bits));
  for (int64_t i = 0; i < outputs * groups; ++i) {
    layer.scales.push_back(random());
    layer.zeros.push_back(random() % (1 << bits));
  }
  return layer;
}

TEST(GptqLayout, UnpacksToWhatWasPacked) {
  for (const int bits : {2, 3, 4, 8}) {
    const QuantizedLayer layer = RandomLayer(96, 192, 3, bits);
    const GptqShape shape{96, 192, 3, bits, 0};
    EXPECT_EQ(UnpackGptq(PackGptq(layer, shape), shape), layer);
  }
}

TEST(GptqLayout, StoresSymmetricZerosLessOne) {
  const auto zeros = [](int bits) {
    QuantizedLayer layer = RandomLayer(32, 32, 1, bits);
    layer.zeros.assign(32, 1 << (bits - 1));
    return PackGptq(layer, {32, 32, 1, bits, 1}).qzeros;
  };
  EXPECT_THAT(zeros(4), Each(0x77777777U));
  EXPECT_THAT(zeros(3), ElementsAre(0xDB6DB6DBU, 0xB6DB6DB6U, 0x6DB6DB6DU));
}

TEST(Safetensors, RefusesAFileCutAtAnyLength) {
  const TempFolder folder;
  const fs::path path = folder.path() / "a";
  WriteQuantizedLayers(path, {{"layer", RandomLayer(2, 32, 1, 4)}});
  const std::string whole = ReadFile(path);
  EXPECT_EQ(ReadQuantizedLayers(path).at("layer"), RandomLayer(2, 32, 1, 4));
  for (size_t size = 0; size < whole.size(); ++size) {
    WriteFile(path, whole.substr(0, size));
    EXPECT_THROW(ReadSafetensorsIndex(path), InputError) << size;
  }
}

TEST(Shards, HoldEveryTensorWithinTheLimit) {
  const TempFolder folder;
  const auto place = [&](const std::string& name) { return folder.path() / name; };
  WriteQuantizedLayers(place("all"),
                       {{"a", RandomLayer(32, 64, 2, 4)}, {"b", RandomLayer(32, 32, 1, 4)}});
  const TensorIndex source = ReadSafetensorsIndex(place("all"));

  ModelFolder sharded{
      .read_file = [&](const std::string& name) { return ReadFile(place(name)); },
      .read_header = [&](const std::string& name) { return ReadSafetensorsIndex(place(name)); }};
  WriteShards(source, 1500,
              [&](const std::string& name) { return place(sharded.names.emplace_back(name)); });
  EXPECT_THAT(sharded.names,
              ElementsAre("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                          "model.safetensors.index.json"));
  const TensorIndex read = ReadTensorIndex(sharded);
  ASSERT_EQ(read.size(), source.size());
  for (const auto& [name, tensor] : source) {
    EXPECT_EQ(ReadValues<uint8_t>(read.at(name)), ReadValues<uint8_t>(tensor)) << name;
  }
}

}  // namespace
}  // namespace quarry
