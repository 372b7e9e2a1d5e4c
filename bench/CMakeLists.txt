quarry_library(quarry_simulation SOURCES simulation.cc LINKS quarry_planner)

add_executable(simulate simulate.cc)
quarry_configure(simulate PRIVATE "quarry_simulation;quarry_recipe")

add_executable(load load.cc)
quarry_configure(load PRIVATE quarry_coordinator)
set_target_properties(simulate load PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
