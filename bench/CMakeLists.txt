quarry_benchmark(block SOURCES block.cc kernel_profile.cc LINKS quarry_quant)

if(QUARRY_STANDALONE)
  return()
endif()

quarry_library(quarry_simulation SOURCES simulation.cc LINKS quarry_planner)
quarry_benchmark(simulate SOURCES simulate.cc LINKS quarry_simulation quarry_recipe)
quarry_benchmark(load SOURCES load.cc LINKS quarry_coordinator)
