find_package(RocksDB CONFIG REQUIRED)

quarry_library(quarry_scheduler
  SOURCES job_table.cc run_graph.cc scheduler.cc
  LINKS quarry_store)

quarry_library(quarry_planner
  SOURCES plan/eval.cc plan/job_graph.cc plan/layer_rules.cc plan/outputs.cc plan/parts.cc
          plan/passes.cc plan/planner.cc plan/samples.cc plan/source_model.cc plan/tuning.cc
  LINKS quarry_formats quarry_scheduler)

quarry_library(quarry_coordinator
  SOURCES coordinator.cc rocks_ledger.cc service.cc
  LINKS quarry_planner quarry_rpc RocksDB::rocksdb-shared)
