// For libFuzzer: feeds the parser that QUARRY_PARSER names. With QUARRY_CORPUS instead, it writes
// each parser's seeds to a folder of its name there.

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "tests/fuzz/parsers.h"

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const auto corpus = quarry::GetEnv("QUARRY_CORPUS");
  if (!corpus) return 0;
  for (const quarry::Parser& parser : quarry::AllParsers()) {
    const auto folder = quarry::fs::path(*corpus) / parser.name;
    quarry::fs::create_directories(folder);
    for (size_t i = 0; i < parser.seeds.size(); ++i)
      quarry::WriteFile(folder / std::to_string(i), parser.seeds[i]);
  }
  std::exit(0);
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  static const auto kRead = quarry::FindParser(quarry::GetEnv("QUARRY_PARSER").value_or("")).read;
  try {
    kRead({bytes, size});
  } catch (const quarry::InputError&) {
    return 0;
  }
  return 0;
}
