quarry_library(quarry_rpc
  SOURCES client.cc home.cc transport.cc
  LINKS quarry_digest quarry_service_proto)
