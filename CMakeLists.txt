cmake_minimum_required(VERSION 3.29)
project(quarry VERSION 0.1.0 LANGUAGES CXX)

include(cmake/Quarry.cmake)

# What `./dev build` makes; each program adds itself.
add_custom_target(programs)

foreach(folder base proto recipe store hub model quant stages rpc worker coordinator cli bench
               tests)
  add_subdirectory(${folder})
endforeach()
