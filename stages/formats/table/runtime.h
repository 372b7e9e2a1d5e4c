#pragma once

#include <format>
#include <set>
#include <string>

#include "base/error.h"
#include "model/config/config.h"
#include "proto/recipe.pb.h"

// What runtimes with a fixed computation for each family have in common.
namespace quarry::table {

// Refuses models that a format's runtime would fail on or misread.
class Limits {
 public:
  Limits(std::string_view format, std::string_view runtime) : format_(format), runtime_(runtime) {}

  // `problem` goes on from the runtime's name: "has no such bias".
  void Require(bool holds, std::string_view problem) const {
    if (holds) return;
    throw InputError("format {} cannot hold this model, because {} {}; use another format", format_,
                     runtime_, problem);
  }

 private:
  std::string_view format_;
  std::string_view runtime_;
};

// The n for which just every n-th main block has full attention. Zero if there is none.
int64_t FullInterval(const Architecture& architecture);

bool HasWindows(const Architecture& architecture);

// The most tokens in a chat. A runtime without the model's windows is right only within the first.
int64_t ChooseContext(const proto::Output& keys, const ModelConfig& config, bool runs_windows);
void NoteContext(const proto::Output& keys, const ModelConfig& config, bool runs_windows,
                 std::set<std::string>& notes);

bool IsLicence(const std::string& file);

}  // namespace quarry::table
