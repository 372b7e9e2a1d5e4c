# Precompiled headers, as parsing them is most of the time that a file takes. None changes with the project.

file(CONFIGURE OUTPUT empty.cc CONTENT "")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS base/format_instance.h)

# quarry_precompile(NAME HEADERS header... LINKS target... OPTIONS flag... FOR target...)
function(quarry_precompile name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;LINKS;OPTIONS;FOR")
  add_library(${name} OBJECT ${PROJECT_BINARY_DIR}/empty.cc)
  quarry_configure(${name} PRIVATE "nlohmann_json::nlohmann_json;${arg_LINKS}")
  target_compile_options(${name} PRIVATE ${arg_OPTIONS})
  target_precompile_headers(${name} PRIVATE <base/format_instance.h> <algorithm> <cmath>
    <filesystem> <functional> <iostream> <map> <ranges> <set> <span> ${arg_HEADERS})
  # GCC never writes the same bytes twice, so ccache is to hash this in their place.
  get_target_property(headers ${name} PRECOMPILE_HEADERS)
  file(SHA256 ${PROJECT_SOURCE_DIR}/base/format_instance.h own)
  file(WRITE ${PROJECT_BINARY_DIR}/CMakeFiles/${name}.dir/cmake_pch.hxx.gch.sum
       "${headers} ${own} ${CMAKE_PREFIX_PATH} ${QUARRY_TORCH}")
  foreach(target ${arg_FOR})
    if(TARGET ${target})
      target_precompile_headers(${target} REUSE_FROM ${name})
      # ccache needs it.
      target_compile_options(${target} PRIVATE -fpch-preprocess)
    endif()
  endforeach()
endfunction()

if(NOT QUARRY_STANDALONE)
  find_package(nlohmann_json CONFIG REQUIRED)
  find_package(Protobuf CONFIG REQUIRED)
  if(NOT QUARRY_TORCH)
    find_package(Torch CONFIG REQUIRED)
  endif()
endif()

set(torch HEADERS <ATen/core/Tensor.h> <random> LINKS torch_cpu OpenMP::OpenMP_CXX)
set(json HEADERS <nlohmann/json.hpp>)
set(protobuf HEADERS <google/protobuf/extension_set.h> <google/protobuf/generated_message_bases.h>
                     <google/protobuf/map_field.h> <google/protobuf/message.h>
             LINKS protobuf::libprotobuf)
set(gmock HEADERS <gmock/gmock.h> LINKS GTest::gmock_main OPTIONS -O0)

quarry_precompile(numeric_headers ${torch} FOR quarry_model quarry_quant block)
quarry_precompile(numeric_test_headers ${torch} ${gmock} HEADERS <ATen/Context.h>
  FOR numeric_test device_test emulated_test)
set(plain quarry_model_description quarry_tokenizer quarry_chat_template quarry_quant_description)
quarry_precompile(plain_headers ${json} FOR ${plain})
if(QUARRY_SANITIZER STREQUAL address)
  # The fuzzer spends its time in these.
  set_property(TARGET plain_headers ${plain} APPEND PROPERTY COMPILE_OPTIONS -O1)
endif()
if(QUARRY_STANDALONE)
  return()
endif()
quarry_precompile(service_headers ${json} ${protobuf}
  FOR quarry_proto quarry_service_proto quarry_outcome quarry_recipe quarry_store quarry_s3
      quarry_hub quarry_data quarry_formats quarry_rpc quarry_channel quarry_worker quarry_stage_host
      quarry_scheduler quarry_report quarry_pages quarry_planner quarry_coordinator quarry
      quarry_simulation simulate load hub_probe quarry_parsers)
quarry_precompile(service_test_headers ${protobuf} ${gmock} FOR system_test)
quarry_precompile(stage_headers ${torch} ${protobuf} FOR quarry-stage probe)
