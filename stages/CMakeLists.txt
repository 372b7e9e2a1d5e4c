quarry_library(quarry_formats
  SOURCES formats/auto_round/auto_round.cc formats/format.cc formats/gptq_layout.cc
          formats/shards.cc source_tensors.cc
  LINKS quarry_hub quarry_quant_description)

find_package(Parquet CONFIG REQUIRED)

quarry_program(quarry-stage
  SOURCES calibrate/calibrate.cc calibrate/documents.cc calibrate/parquet.cc check/check.cc
          fetch/fetch.cc forward/forward.cc hidden.cc job_weights.cc main.cc pack/pack.cc
          sample/sample.cc score/score.cc tune/tune.cc
  LINKS quarry_formats quarry_quant quarry_stage_host quarry_tokenizer Parquet::parquet_shared)
