find_package(CURL REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)

quarry_library(quarry_hub
  SOURCES cache.cc client.cc dataset.cc dataset_layout.cc dataset_pieces.cc
          digest_memo.cc http.cc source.cc
  LINKS quarry_digest quarry_proto CURL::libcurl nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp)
