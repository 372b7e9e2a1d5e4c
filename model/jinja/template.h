#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "model/jinja/value.h"

namespace quarry::jinja {

// The part of Jinja that chat templates use, set up as in transformers. It gives Jinja's text or
// an error, never a guess: an InputError for what is not implemented or would not end, and a
// Refusal where Jinja would raise one too.
//
// It is our own because conda-forge has no library for it: inja is another language, and llama.cpp
// installs no headers for its engine.
class Template {
 public:
  // `source` must be valid UTF-8.
  explicit Template(std::string_view source);

  std::string Render(const Dict& variables) const { return render_(variables); }

 private:
  std::function<std::string(const Dict&)> render_;
};

}  // namespace quarry::jinja
