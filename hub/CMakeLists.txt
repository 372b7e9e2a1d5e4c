find_package(CURL REQUIRED)
find_package(aws-c-common CONFIG REQUIRED)
find_package(aws-checksums CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)

quarry_library(quarry_hub
  SOURCES access.cc api.cc cache.cc catalog.cc client.cc dataset.cc dataset_layout.cc
          dataset_pieces.cc destination.cc digest_memo.cc front_matter.cc http.cc lfs.cc
          publish.cc source.cc
  LINKS quarry_digest quarry_proto AWS::aws-checksums CURL::libcurl nlohmann_json::nlohmann_json
        yaml-cpp::yaml-cpp)
