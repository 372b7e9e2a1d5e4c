quarry_library(quarry_simulation SOURCES simulation.cc LINKS quarry_planner)

add_executable(simulate simulate.cc)
quarry_configure(simulate PRIVATE "quarry_simulation;quarry_recipe")
set_target_properties(simulate PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
