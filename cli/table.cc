#include "cli/table.h"

#include <algorithm>
#include <format>

namespace quarry {

std::string FormatTable(const Table& rows, const std::string& indent) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line = indent;
    for (size_t i = 0; i < row.size(); ++i) line += std::format("{:{}}", row[i], widths[i] + 2);
    text += Printable(line.substr(0, line.find_last_not_of(' ') + 1)) + '\n';
  }
  return text;
}

std::string Printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  return text;
}

}  // namespace quarry
