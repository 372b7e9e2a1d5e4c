#pragma once

#include <string>
#include <vector>

#include "model/chat.h"
#include "stages/formats/format.h"
#include "stages/formats/table/encoding.h"
#include "stages/formats/table/entry.h"

namespace quarry::table {

// How a format spreads its entries over files.
struct Filing {
  // An entry is padded to a multiple of this.
  uint64_t alignment = 1;
  // A file grows past this only for a single plane.
  uint64_t file_bytes = UINT64_MAX;
  // Several jobs may write one entry.
  bool cuts_entries = false;
  // Each file's MD5 is stored beside it.
  bool sums = false;
};

// What one export job writes.
struct Part {
  struct Place {
    size_t file;
    uint64_t offset;
    uint64_t row_bytes;
  };

  // Some rows of an entry.
  struct Item {
    Entry entry;
    std::string encoding;
    int64_t first_row;
    int64_t rows;
    // For each plane.
    std::vector<Place> places;
  };

  std::vector<Item> items;
  // Of each file.
  std::vector<uint64_t> sizes;

  static std::string FileName(size_t file) { return std::to_string(file); }
  static std::string SumName(size_t file) { return FileName(file) + ".md5"; }
};

// What the stage "join" works from.
struct Joined {
  proto::Output keys;
  SideFiles files;
  ModelConfig config;
  // Those of the input "parts".
  std::vector<Part> parts;
};

// A format that is a table of named tensors, which its runtime knows what to do with.
class TableFormat : public Format {
 public:
  void NameTypes(OutputSpec& output, const Checkpoint& checkpoint) const final;
  PlannedFolder Plan(const OutputSpec& output, const std::vector<TunedLayers>& tuned,
                     OutputJobs& jobs) const final;

  Part Lay(const std::string& family, const Architecture& architecture,
           const proto::TablePart& part) const;

  // `family` is the source's name for it, or the format's. The head's unit stands for all that is
  // outside the blocks.
  virtual std::vector<Entry> Entries(const std::string& family, const Architecture& architecture,
                                     const Unit& unit) const = 0;
  virtual Filing filing() const = 0;

  // Names the encoding of one of a unit's entries.
  using ChooseEncoding = std::function<std::string(const Entry& entry, const Unit& unit)>;
  // Valid while the arguments live.
  virtual ChooseEncoding Encodings(const OutputSpec& output,
                                   const Checkpoint& checkpoint) const = 0;
  virtual const Encoding& FindEncoding(const std::string& name) const = 0;

  // About how much Join writes.
  virtual uint64_t JoinedBytes(const Checkpoint& checkpoint,
                               const std::vector<proto::SourceFile>& side_files) const = 0;
  // Writes what describes the parts, and keeps their files.
  virtual void Join(const Joined& joined, JobContext& job) const = 0;
};

const TableFormat& FindTableFormat(std::string_view name);

}  // namespace quarry::table
