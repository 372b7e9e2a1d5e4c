find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)

# Generated code counts as a system header: it is not ours to lint.
function(quarry_proto name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_library(${name} STATIC)
  list(TRANSFORM arg_SOURCES PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
  protobuf_generate(TARGET ${name} PROTOS ${arg_SOURCES} IMPORT_DIRS ${PROJECT_SOURCE_DIR}
                    PROTOC_OUT_DIR ${PROJECT_BINARY_DIR}/generated)
  target_include_directories(${name} SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/generated)
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf ${arg_LINKS})
endfunction()

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated)
quarry_proto(quarry_proto
  SOURCES adopt.proto budget.proto calibrate.proto credentials.proto eval.proto job.proto
          ledger.proto plan.proto publish.proto recipe.proto run.proto sensitivity.proto
          source.proto stage.proto tasks.proto trace.proto watch.proto)

quarry_proto(quarry_service_proto SOURCES service.proto LINKS quarry_proto gRPC::grpc++)
protobuf_generate(TARGET quarry_service_proto PROTOS ${CMAKE_CURRENT_SOURCE_DIR}/service.proto
                  IMPORT_DIRS ${PROJECT_SOURCE_DIR} PROTOC_OUT_DIR ${PROJECT_BINARY_DIR}/generated
                  LANGUAGE grpc GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
                  PLUGIN "protoc-gen-grpc=\$<TARGET_FILE:gRPC::grpc_cpp_plugin>")

quarry_library(quarry_outcome SOURCES outcome.cc LINKS quarry_base quarry_proto)
