#include "proto/outcome.h"

#include <utf8_validity.h>

#include "base/error.h"
#include "base/file.h"

namespace quarry {

std::string Sendable(std::string text) {
  for (size_t valid = 0; (valid = utf8_range::SpanStructurallyValid(text)) < text.size();) {
    text[valid] = '?';
  }
  return text;
}

proto::Outcome OutcomeOf(const std::exception& error) {
  proto::Outcome outcome;
  const std::string message = Sendable(error.what());
  if (dynamic_cast<const InputError*>(&error) != nullptr) {
    outcome.set_invalid_input(message);
  } else if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
             message.contains("allocate memory")) {
    // libtorch has no type of error for the CPU's memory.
    outcome.set_out_of_memory(true);
  } else if (IsNoRoom(error)) {
    outcome.set_no_room(message);
  } else {
    // libtorch appends a stack trace.
    outcome.set_failure(message.substr(0, message.find('\n')));
  }
  return outcome;
}

}  // namespace quarry
