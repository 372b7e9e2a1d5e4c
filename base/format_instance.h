#pragma once

// Part of every precompiled header. libstdc++ ships the body of std::format for C++20 alone, and
// otherwise compiles it into each file, for three seconds. This has it compiled once.

#include <format>

#if _GLIBCXX_RELEASE == 16
#define QUARRY_FORMAT_INSTANCE                                                    \
  template std::format_context::iterator std::__format::__do_vformat_to<char, 1>( \
      std::format_context::iterator, std::string_view, std::format_context&);
extern QUARRY_FORMAT_INSTANCE
#else
#define QUARRY_FORMAT_INSTANCE
#endif
