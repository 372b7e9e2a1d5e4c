#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "model/checkpoint.h"
#include "quant/bit_stream.h"
#include "stages/formats/checkpoint/checkpoint_format.h"
#include "stages/formats/checkpoint/shards.h"

namespace quarry {
namespace {

using testing::Each;
using testing::ElementsAre;

QuantizedLayer RandomLayer(const Grid& grid, int64_t outputs, int64_t inputs) {
  std::mt19937 random(grid.bits);
  QuantizedLayer layer = EmptyLayer(grid, outputs, inputs);
  for (uint32_t& word : layer.codes) word = random();
  for (float& scale : layer.scales) scale = std::ldexp(1.0F, -static_cast<int>(random() % 8));
  for (uint8_t& zero : layer.zeros) {
    if (!grid.is_float())
      zero = grid.symmetric ? 1 << (grid.bits - 1) : random() % (1 << grid.bits);
  }
  return layer;
}

class Layouts : public testing::Test {
 protected:
  // As the layer "a".
  const Layout& Store(const char* format, const char* name, const QuantizedLayer& layer) {
    const Layout& layout = FindCheckpointFormat(format).FindLayout(name);
    std::map<std::string, TensorType> types;
    for (const auto& [suffix, type] : layout.Tensors(layer.grid, layer.outputs, layer.inputs)) {
      types["a." + suffix] = type;
    }
    const SafetensorsWriter writer(folder_.path() / "a", types);
    layout.Pack(layer, [&](const std::string& suffix, std::span<const std::byte> bytes) {
      EXPECT_EQ(bytes.size(), types.at("a." + suffix).bytes());
      writer.Write("a." + suffix, bytes);
    });
    tensors_ = ReadSafetensorsIndex(folder_.path() / "a");
    return layout;
  }

  void ExpectRoundTrip(const char* format, const char* name, const Grid& grid) {
    const QuantizedLayer layer = RandomLayer(grid, 96, 192);
    const Layout& layout = Store(format, name, layer);
    QuantizedLayer read = layout.Unpack(tensors_, "a", {}).value_or(QuantizedLayer());
    read.grid.symmetric = grid.symmetric;
    EXPECT_TRUE(read == layer) << format << " at " << grid.bits;
    EXPECT_FALSE(layout.Unpack(tensors_, "b", {}));
  }

  std::vector<uint32_t> Words(const std::string& suffix) const {
    return ReadValues<uint32_t>(tensors_.at("a." + suffix));
  }

  TempFolder folder_;
  TensorIndex tensors_;
};

TEST_F(Layouts, UnpackToWhatWasPacked) {
  for (const int bits : {2, 3, 4, 8}) {
    ExpectRoundTrip("auto_round", "auto_round", {bits, 64, false});
    ExpectRoundTrip("gptq", "", {bits, 64, true});
    for (const bool symmetric : {true, false})
      ExpectRoundTrip("compressed_tensors", "", {bits, 64, symmetric});
  }
  ExpectRoundTrip("awq", "", {4, 64, false});
  ExpectRoundTrip("compressed_tensors", "", {8, 192, true, Number::kFp8});
  ExpectRoundTrip("compressed_tensors", "", {4, 32, true, Number::kMxfp4});
  ExpectRoundTrip("compressed_tensors", "", {4, 16, true, Number::kNvfp4, 256});
}

TEST_F(Layouts, GptqStoresSymmetricZerosLessOne) {
  Store("gptq", "", RandomLayer({4, 32}, 32, 32));
  EXPECT_THAT(Words("qzeros"), Each(0x77777777U));
  Store("gptq", "", RandomLayer({3, 32}, 32, 32));
  EXPECT_THAT(Words("qzeros"), ElementsAre(0xDB6DB6DBU, 0xB6DB6DB6U, 0x6DB6DB6DU));
}

TEST_F(Layouts, AwqInterleavesOutputsAndStoresZerosAsTheyAre) {
  QuantizedLayer layer = RandomLayer({4, 32}, 8, 32);
  for (int64_t i = 0; i < std::ssize(layer.codes); ++i)
    layer.codes[i] = 0x11111111U * (i / layer.words());
  Store("awq", "", layer);
  EXPECT_THAT(Words("qweight"), Each(0x75316420U));
  EXPECT_THAT(Words("qzeros"), Each(0x88888888U));
}

TEST(QuantizedLayers, KeepTheirGrids) {
  const TempFolder folder;
  const fs::path path = folder.path() / "layers";
  const QuantizedLayers layers = {
      {"short", RandomLayer({.bits = 3, .group_size = 40, .balanced = true}, 4, 64)},
      {"whole", RandomLayer({4, 32}, 4, 64)}};
  WriteQuantizedLayers(path, layers);
  const TensorIndex index = ReadSafetensorsIndex(path);
  for (const auto& [name, layer] : layers) EXPECT_EQ(ReadQuantizedLayer(index, name), layer);
}

TEST(BitStream, PutsEachValueAtItsOwnBits) {
  for (const int bits : {2, 3, 4, 8}) {
    std::mt19937 random(bits);
    std::vector<uint8_t> values(96);
    for (uint8_t& value : values) value = random() % (1 << bits);
    const std::vector<uint32_t> words = PackBits(values, bits);
    for (int bit = 0; bit < 96 * bits; ++bit) {
      ASSERT_EQ((words[bit / 32] >> bit % 32) & 1, (values[bit / bits] >> bit % bits) & 1U);
    }
    EXPECT_EQ(UnpackBits(words, bits), values);
  }
}

TEST(Safetensors, RefusesAFileCutAtAnyLength) {
  const TempFolder folder;
  const fs::path path = folder.path() / "a";
  WriteQuantizedLayers(path, {{"layer", RandomLayer({4, 32}, 2, 32)}});
  const std::string whole = ReadFile(path);
  EXPECT_TRUE(ReadQuantizedLayer(ReadSafetensorsIndex(path), "layer") ==
              RandomLayer({4, 32}, 2, 32));
  for (size_t size = 0; size < whole.size(); ++size) {
    WriteFile(path, whole.substr(0, size));
    EXPECT_THROW(ReadSafetensorsIndex(path), InputError) << size;
  }
}

TEST(Shards, HoldEveryTensorWithinTheLimit) {
  const TempFolder folder;
  const auto place = [&](const std::string& name) { return folder.path() / name; };
  WriteQuantizedLayers(place("all"),
                       {{"a", RandomLayer({4, 32}, 32, 64)}, {"b", RandomLayer({4, 32}, 32, 32)}});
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
