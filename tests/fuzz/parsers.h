#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace quarry {

// A reader of what users or the Hub bring.
struct Parser {
  std::string name;
  // On any bytes it must return, or throw an InputError.
  void (*read)(const std::string& bytes);
  // It accepts these.
  std::vector<std::string> seeds;
};

const std::vector<Parser>& AllParsers();
const Parser& FindParser(std::string_view name);

}  // namespace quarry
