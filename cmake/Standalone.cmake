# What the standalone build has in place of the toolchain's packages: see bench/standalone.

set(QUARRY_HEADERS ${PROJECT_SOURCE_DIR}/.standalone CACHE PATH "What `bench/standalone pack` made")

add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
target_include_directories(nlohmann_json::nlohmann_json INTERFACE ${QUARRY_HEADERS}/include)

add_library(highway STATIC model/cpu/without_libhwy.cc)
target_include_directories(highway SYSTEM PUBLIC ${QUARRY_HEADERS}/include)
target_compile_definitions(highway PUBLIC HWY_HEADER_ONLY HWY_STATIC_DEFINE)
add_library(hwy::hwy ALIAS highway)

set(gtest ${QUARRY_HEADERS}/googletest)
set(gmock ${QUARRY_HEADERS}/googlemock)
add_library(gmock_main STATIC
  ${gtest}/src/gtest-all.cc ${gmock}/src/gmock-all.cc ${gmock}/src/gmock_main.cc)
target_include_directories(gmock_main SYSTEM PUBLIC ${gtest}/include ${gmock}/include
                                      PRIVATE ${gtest} ${gmock})
target_compile_options(gmock_main PRIVATE -O0 -w)
add_library(GTest::gmock_main ALIAS gmock_main)
