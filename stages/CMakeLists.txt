quarry_library(quarry_formats
  SOURCES formats/auto_round/auto_round.cc formats/awq/awq.cc
          formats/checkpoint/checkpoint_format.cc formats/checkpoint/gptq_layout.cc
          formats/checkpoint/modules.cc formats/checkpoint/shards.cc
          formats/compressed_tensors/compressed_tensors.cc formats/compressed_tensors/layout.cc
          formats/format.cc formats/gptq/gptq.cc source_tensors.cc
  LINKS quarry_hub quarry_quant_description)

find_package(Parquet CONFIG REQUIRED)

quarry_program(quarry-stage
  SOURCES calibrate/calibrate.cc calibrate/documents.cc calibrate/parquet.cc check/check.cc
          fetch/fetch.cc forward/forward.cc hidden.cc job_weights.cc main.cc pack/pack.cc
          sample/sample.cc score/score.cc tune/tune.cc
  LINKS quarry_formats quarry_quant quarry_stage_host quarry_tokenizer Parquet::parquet_shared)
