quarry_library(quarry_store
  SOURCES blob_store.cc blob_writer.cc scratch.cc store.cc
  LINKS quarry_digest quarry_proto)

find_package(ZLIB REQUIRED)
find_package(AWSSDK CONFIG REQUIRED COMPONENTS s3)
quarry_library(quarry_s3 SOURCES s3_store.cc LINKS quarry_store aws-cpp-sdk-s3 aws-cpp-sdk-core)
