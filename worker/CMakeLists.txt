quarry_library(quarry_channel SOURCES channel.cc memory.cc LINKS quarry_base quarry_proto)

quarry_library(quarry_worker
  SOURCES process.cc worker.cc
  LINKS quarry_channel quarry_rpc)

# The child's side: runs stages that it is given, without knowing any.
quarry_library(quarry_stage_host SOURCES stage_host.cc LINKS quarry_channel quarry_store)
