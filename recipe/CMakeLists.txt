find_package(yaml-cpp CONFIG REQUIRED)

quarry_library(quarry_recipe
  SOURCES keys.cc recipe.cc schema.cc yaml.cc
  LINKS quarry_base quarry_proto yaml-cpp::yaml-cpp)
