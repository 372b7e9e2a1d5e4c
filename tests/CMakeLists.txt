quarry_test(numeric_test SOURCES unit/kernels_test.cc unit/methods_test.cc unit/ops_test.cc
                                 unit/sensitivity_test.cc unit/solve_test.cc
                         LINKS quarry_quant)
quarry_test(device_test SOURCES unit/device_test.cc LINKS quarry_quant)

if(QUARRY_STANDALONE)
  return()
endif()

quarry_test(system_test
  SOURCES unit/base_test.cc unit/cluster_test.cc unit/durability_test.cc unit/formats_test.cc
          unit/history_test.cc unit/job_key_test.cc unit/knapsack_test.cc unit/ledger_test.cc
          unit/publishing_test.cc unit/scheduler_test.cc
          unit/service_test.cc unit/sharing_test.cc
  LINKS quarry_coordinator quarry_simulation)
set_source_files_properties(unit/history_test.cc PROPERTIES COMPILE_OPTIONS -O2)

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
