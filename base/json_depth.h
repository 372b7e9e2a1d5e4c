#pragma once

#include <string_view>

namespace quarry {

// An InputError that names `place` if JSON text is nested over 64 deep. Copying or printing such a
// value could overflow the stack.
void RequireShallowJson(std::string_view text, std::string_view place);

}  // namespace quarry
