#pragma once

#include <memory>
#include <string>
#include <vector>

#include "stages/formats/table/table_format.h"

namespace quarry::table {

// An entry as a folder's own files describe it.
struct StoredEntry {
  std::string encoding;
  // Only their bytes count.
  std::vector<StoredTensor> planes;
};

// Nothing if the folder lacks it.
using FindEntry = std::function<std::optional<StoredEntry>(const Entry&)>;

// Has the source's tensors of the main blocks, around them and, if `has_mtp`, of the MTP head,
// decoded to fp32 as they are read. It has a head of its own if the folder does.
std::unique_ptr<PackedModel> ReadBack(const TableFormat& format, const std::string& family,
                                      const Architecture& architecture, const FindEntry& find,
                                      bool has_mtp = false);

}  // namespace quarry::table
