# Compiler settings, and the kinds of target that the folders declare.

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_link_options(LINKER:--as-needed)

# The programs find each other and ONNX Runtime by their own place, so those are installed together.
set(QUARRY_LIBEXEC libexec/quarry)

enable_testing()

function(quarry_configure target visibility links)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  # The standalone build meets compilers whose warnings we have not seen.
  target_compile_options(${target} PRIVATE -Wall -Wextra $<$<NOT:$<BOOL:${QUARRY_STANDALONE}>>:-Werror>
                                           -Wno-missing-field-initializers)
  target_link_libraries(${target} ${visibility} ${links})
  if(QUARRY_TORCH)
    target_include_directories(${target} SYSTEM BEFORE PRIVATE $<TARGET_PROPERTY:TORCH_HEADERS>)
  endif()
endfunction()

# quarry_embed(NAME file...) makes NAME.cc; see Embed.cmake.
function(quarry_embed name)
  list(JOIN ARGN "," files)
  set(script ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)
  add_custom_command(OUTPUT ${name}.cc DEPENDS ${ARGN} ${script} VERBATIM
    COMMAND ${CMAKE_COMMAND} -DNAME=${name} -DFILES=${files} -DOUTPUT=${name}.cc -P ${script})
endfunction()

# quarry_library(NAME SOURCES file... LINKS target...)
function(quarry_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_library(${name} STATIC ${arg_SOURCES})
  quarry_configure(${name} PUBLIC "${arg_LINKS}")
endfunction()

# quarry_cuda_library(NAME SOURCES file... LINKS target...) is a library that uses libtorch. Its .cu
# files are left out without QUARRY_CUDA, and see no headers but the project's and CUDA's.
function(quarry_cuda_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  set(kernels ${arg_SOURCES})
  list(FILTER kernels INCLUDE REGEX "[.]cu$")
  list(FILTER arg_SOURCES EXCLUDE REGEX "[.]cu$")
  quarry_library(${name} SOURCES ${arg_SOURCES} LINKS ${arg_LINKS})
  if(QUARRY_CUDA AND kernels)
    add_library(${name}_cu OBJECT ${kernels})
    target_include_directories(${name}_cu PRIVATE ${PROJECT_SOURCE_DIR})
    target_compile_options(${name}_cu PRIVATE --expt-relaxed-constexpr
                           -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${name}_cu>)
    target_link_libraries(${name} PUBLIC cuda_runtime)
  endif()
endfunction()

# quarry_benchmark(NAME SOURCES file... LINKS target...)
function(quarry_benchmark name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_executable(${name} ${arg_SOURCES})
  quarry_configure(${name} PRIVATE "${arg_LINKS}")
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
endfunction()

# quarry_program(NAME SOURCES file... LINKS target...)
function(quarry_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_executable(${name} ${arg_SOURCES})
  quarry_configure(${name} PRIVATE "${arg_LINKS}")
  add_dependencies(programs ${name})
  # A build's own search path would be padded with an empty entry, which means the current folder.
  set_target_properties(${name} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  if(QUARRY_TORCH)
    # The link path leaves out a package that lies inside the checkout.
    set_target_properties(${name} PROPERTIES INSTALL_RPATH ${QUARRY_TORCH}/lib)
  endif()
  install(TARGETS ${name} DESTINATION ${QUARRY_LIBEXEC}/bin)
endfunction()

# quarry_test(NAME SOURCES file... LINKS target... [FILTER pattern])
function(quarry_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "FILTER" "SOURCES;LINKS")
  add_executable(${name} ${arg_SOURCES})
  quarry_configure(${name} PRIVATE "${arg_LINKS};GTest::gmock_main")
  # Test bodies take longer to optimize than to run.
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  # A process for each test would spend much of the time loading libtorch.
  foreach(shard RANGE 3)
    add_test(NAME ${name}.${shard} COMMAND ${name} --gtest_brief=1)
    set_property(TEST ${name}.${shard} PROPERTY ENVIRONMENT
                 GTEST_TOTAL_SHARDS=4 GTEST_SHARD_INDEX=${shard} OMP_WAIT_POLICY=passive)
    if(arg_FILTER)
      set_property(TEST ${name}.${shard} APPEND PROPERTY ENVIRONMENT GTEST_FILTER=${arg_FILTER})
    endif()
  endforeach()
endfunction()
