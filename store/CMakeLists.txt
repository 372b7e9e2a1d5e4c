quarry_library(quarry_store SOURCES blob_store.cc scratch.cc LINKS quarry_digest quarry_proto)
