find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(RocksDB CONFIG REQUIRED)

quarry_library(quarry_scheduler
  SOURCES backup.cc desk.cc gate.cc job_table.cc roster.cc run_graph.cc scheduler/leases.cc
          scheduler/reports.cc scheduler/runs.cc scheduler/storage.cc scheduler/trace.cc
  LINKS quarry_store)

quarry_library(quarry_report
  SOURCES publish/card.cc report.cc
  LINKS quarry_recipe nlohmann_json::nlohmann_json)

# ./dev links the chart library's folder there.
set(charts ${PROJECT_BINARY_DIR}/charts)
set(pages ${CMAKE_CURRENT_SOURCE_DIR}/pages)
quarry_embed(kPageScript ${charts}/bokeh.min.js ${charts}/bokeh-api.min.js ${pages}/elements.js
             ${pages}/charts.js ${pages}/draw.js ${pages}/dashboard.js ${pages}/main.js)
quarry_embed(kPageStyle ${pages}/page.css)
quarry_library(quarry_pages
  SOURCES pages/page.cc kPageScript.cc kPageStyle.cc
  LINKS quarry_report)

quarry_library(quarry_planner
  SOURCES plan/budget.cc plan/eval.cc plan/eval_passes.cc plan/folders.cc plan/free_parts.cc
          plan/job_graph.cc plan/knapsack.cc plan/layer_rules.cc plan/outputs.cc plan/parts.cc
          plan/passes.cc plan/planner.cc plan/publish.cc plan/questions.cc plan/samples.cc
          plan/sensitivity.cc plan/source_model.cc plan/tuning.cc
  LINKS quarry_formats quarry_scheduler)

quarry_library(quarry_coordinator
  SOURCES access.cc collect.cc coordinator.cc errands.cc http_server.cc metrics.cc
          pages/dashboard.cc publish/credentials.cc
          publish/publisher.cc publish/redact.cc receiver.cc replanner.cc rocks_ledger.cc
          service.cc uploads.cc watch/pass.cc watch/records.cc watch/rules.cc watch/schedule.cc
          watch/summary.cc watch/watcher.cc
  LINKS quarry_outcome quarry_pages quarry_planner quarry_recipe quarry_rpc quarry_s3 OpenSSL::SSL
        RocksDB::rocksdb-shared)
set_source_files_properties(watch/pass.cc PROPERTIES
  COMPILE_DEFINITIONS QUARRY_VERSION="${PROJECT_VERSION}")
