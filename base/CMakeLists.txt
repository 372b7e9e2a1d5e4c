# Needs only the standard library, so that model/ and quant/ can use it anywhere.
quarry_library(quarry_base
  SOURCES crash_point.cc file.cc format_instance.cc interrupt.cc json_depth.cc text.cc threads.cc)

if(QUARRY_STANDALONE)
  return()
endif()

find_package(OpenSSL REQUIRED)
quarry_library(quarry_digest SOURCES digest.cc LINKS quarry_base OpenSSL::Crypto)
