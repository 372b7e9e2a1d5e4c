#pragma once

#include <string>
#include <vector>

namespace quarry {

using Table = std::vector<std::vector<std::string>>;

// Aligned columns, one line for each row.
std::string FormatTable(const Table& rows, const std::string& indent = "");

// `text` with control characters replaced, so that a name or message cannot steer the terminal.
std::string Printable(std::string text);

}  // namespace quarry
