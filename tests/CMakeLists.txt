quarry_test(numeric_test SOURCES unit/kernels_test.cc unit/methods_test.cc unit/ops_test.cc
                                 unit/sensitivity_test.cc unit/solve_test.cc
                         LINKS quarry_quant)
quarry_test(device_test SOURCES unit/device_test.cc unit/test_device.cc LINKS quarry_quant)

if(QUARRY_STANDALONE)
  return()
endif()

# The same tests on the CUDA kernels, built as C++. These objects hide any that nvcc made.
# Those that the filter leaves out take minutes.
set(kernels ../model/cuda/delta.cu ../model/cuda/rows.cu ../quant/cuda/columns.cu
            ../quant/cuda/fp8.cu ../quant/cuda/steps.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(emulated_kernels OBJECT ${kernels} emulator/threads.cc)
quarry_configure(emulated_kernels PRIVATE quarry_model_description)
target_include_directories(emulated_kernels BEFORE PRIVATE emulator)
# A GPU faults on a misaligned access. Fortified _longjmp refuses to change stacks.
target_compile_options(emulated_kernels PRIVATE -fsanitize=alignment -fsanitize-trap=alignment
  -fno-extern-tls-init -fno-strict-aliasing -U_FORTIFY_SOURCE -Wno-unknown-pragmas -Wno-sign-compare -Wno-narrowing)
quarry_test(emulated_test SOURCES emulator/device.cc unit/device_test.cc
                          LINKS emulated_kernels quarry_quant
                          FILTER "Device.*:*Dense*:*Experts/refit0:*DeltaNet/gptq0")

quarry_library(quarry_parsers SOURCES fuzz/parsers.cc
                              LINKS quarry_chat_template quarry_coordinator quarry_data)
if(QUARRY_SANITIZER STREQUAL address)
  add_executable(fuzz fuzz/main.cc)
  quarry_configure(fuzz PRIVATE "quarry_parsers;-fsanitize=fuzzer")
  set_target_properties(fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()

quarry_test(system_test
  SOURCES unit/base_test.cc unit/cluster_test.cc unit/durability_test.cc unit/formats_test.cc
          unit/history_test.cc unit/job_key_test.cc unit/knapsack_test.cc unit/ledger_test.cc
          unit/parsers_test.cc unit/publishing_test.cc unit/scheduler_test.cc
          unit/service_test.cc unit/sharing_test.cc
  LINKS quarry_coordinator quarry_parsers quarry_simulation)
if(QUARRY_SANITIZER STREQUAL thread)
  add_library(tsan_locks OBJECT tsan_locks.cc)
  quarry_configure(tsan_locks PRIVATE quarry_proto)
  foreach(program quarry system_test)
    target_link_libraries(${program} PRIVATE tsan_locks)
  endforeach()
endif()
set_source_files_properties(unit/history_test.cc PROPERTIES COMPILE_OPTIONS -O2
                                                            SKIP_PRECOMPILE_HEADERS ON)

# Lets the end-to-end tests hold the tokenizer and the blocks against their judges.
add_executable(probe e2e/probe.cc)
quarry_configure(probe PRIVATE "quarry_chat_template;quarry_hub;quarry_model")

# Lets them run llama.cpp itself.
find_package(nlohmann_json CONFIG REQUIRED)
find_library(LLAMA llama REQUIRED)
add_executable(llama_probe e2e/llama_probe.cc)
quarry_configure(llama_probe PRIVATE "quarry_base;nlohmann_json::nlohmann_json;${LLAMA}")
set_target_properties(probe llama_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# Lets them, and the benchmark, drive the Hub client by itself.
add_executable(hub_probe e2e/hub_probe.cc)
quarry_configure(hub_probe PRIVATE quarry_hub)
set_target_properties(hub_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
