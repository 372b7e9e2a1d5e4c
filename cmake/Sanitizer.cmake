# The builds that `./dev sanitize` and `./dev fuzz` use.

# Optimizing takes longer than it saves in the tests.
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -gline-tables-only -fno-omit-frame-pointer -DNDEBUG")
set(sanitizers -fsanitize=${QUARRY_SANITIZER})
if(QUARRY_SANITIZER STREQUAL address)
  list(APPEND sanitizers -fsanitize=undefined,fuzzer-no-link -fno-sanitize=function,vptr
                         -fno-sanitize-recover=all)
endif()
add_link_options(${sanitizers})
add_compile_options(${sanitizers} -w -D_GLIBCXX_ASSERTIONS)

# Abseil and Protobuf change their layouts if they see a sanitizer, but their libraries have none.
file(CONFIGURE OUTPUT hidden/absl/base/config.h CONTENT [[
#include_next <absl/base/config.h>
#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_LEAK_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER
]])
include_directories(BEFORE ${PROJECT_BINARY_DIR}/hidden)
# Clang reads a precompiled header's text again, for generated code too.
include_directories(${PROJECT_SOURCE_DIR})
