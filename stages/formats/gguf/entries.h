#pragma once

#include <string>
#include <vector>

#include "stages/formats/table/entry.h"

namespace quarry::gguf {

// llama.cpp's name for a family, given that or the source's.
std::string ArchitectureName(const std::string& family);

// See TableFormat::Entries.
std::vector<table::Entry> ListEntries(const std::string& family, const Architecture& architecture,
                                      const Unit& unit);

// Whether llama.cpp has a delta net's value heads in another order.
bool MovesValueHeads(const Architecture& architecture);

}  // namespace quarry::gguf
