#pragma once

#include <format>
#include <stdexcept>
#include <utility>

namespace quarry {

// The user's recipe, model or data is at fault: the work is not retried, and the exit status is 2.
// The message names the cause and the fix. Any other exception is a failure worth a retry.
class InputError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit InputError(std::format_string<Args...> format, Args&&... args)
      : std::runtime_error(std::format(format, std::forward<Args>(args)...)) {}
};

// The coordinator or the store cannot serve just now, and the same call may work later.
class Unavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace quarry
