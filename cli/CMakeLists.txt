find_package(CLI11 CONFIG REQUIRED)

quarry_program(quarry
  SOURCES commands.cc compare.cc completion.cc deliver.cc local_run.cc main.cc operate.cc
          plan_view.cc run_view.cc session.cc starter.cc table.cc upload.cc watch.cc watch_view.cc
          worker_pool.cc
  LINKS quarry_coordinator quarry_recipe quarry_worker CLI11::CLI11)
set_source_files_properties(main.cc PROPERTIES
  COMPILE_DEFINITIONS QUARRY_VERSION="${PROJECT_VERSION}")
