#include "base/json_depth.h"

#include "base/error.h"

namespace quarry {

void RequireShallowJson(std::string_view text, std::string_view place) {
  constexpr int64_t kDeepest = 64;
  int64_t depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kDeepest) {
      throw InputError("{} is nested over {} deep", place, kDeepest);
    }
  }
}

}  // namespace quarry
