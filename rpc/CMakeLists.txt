quarry_library(quarry_rpc
  SOURCES client.cc home.cc secrets.cc transport.cc
  LINKS quarry_service_proto quarry_store)
