quarry_library(quarry_channel SOURCES channel.cc memory.cc LINKS quarry_outcome)

quarry_library(quarry_worker
  SOURCES cache.cc gpus.cc lease.cc process.cc supply.cc worker.cc
  LINKS quarry_channel quarry_hub quarry_rpc quarry_s3 ${CMAKE_DL_LIBS})
set_source_files_properties(gpus.cc PROPERTIES
  COMPILE_DEFINITIONS QUARRY_HAS_CUDA=$<BOOL:${QUARRY_CUDA}>)

# The child's side: runs stages that it is given, without knowing any.
quarry_library(quarry_stage_host SOURCES stage_host.cc LINKS quarry_channel quarry_store)
