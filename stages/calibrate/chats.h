#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "model/chat_template.h"
#include "proto/calibrate.pb.h"
#include "stages/calibrate/rows.h"

namespace quarry {

// Writes the chats of one job's data. Those that the template refuses are left out, since a user
// cannot mend a few rows of another's data set.
class Chats {
 public:
  explicit Chats(const proto::CalibrateTask& task) : task_(task) {}

  // Empty if the chat is refused. An InputError once most have been.
  std::string Render(const Row& messages, const Row& tools, const std::string& place);

  // An InputError if any was refused, for when too few are left.
  void BlameRefusals() const;

  // Tells where the text differs from what transformers would make of the rows.
  void AddNotes(Monitor& monitor) const;

 private:
  const ChatTemplate& Template(const std::string& place);
  std::string Refusals() const;

  const proto::CalibrateTask& task_;
  std::optional<ChatTemplate> template_;
  int64_t accepted_ = 0;
  int64_t refused_ = 0;
  std::string first_refusal_;
  std::set<std::string> notes_;
};

}  // namespace quarry
