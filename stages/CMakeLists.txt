find_package(ONNX CONFIG REQUIRED)

quarry_library(quarry_formats
  SOURCES formats/auto_round/auto_round.cc formats/awq/awq.cc
          formats/checkpoint/checkpoint_format.cc formats/checkpoint/gptq_layout.cc
          formats/checkpoint/modules.cc formats/checkpoint/plan.cc formats/checkpoint/shards.cc
          formats/compressed_tensors/compressed_tensors.cc formats/compressed_tensors/layout.cc
          formats/format.cc formats/gptq/gptq.cc formats/onnx/attention.cc formats/onnx/builder.cc
          formats/onnx/content.cc formats/onnx/decoder.cc formats/onnx/delta_net.cc
          formats/onnx/files.cc formats/onnx/genai_config.cc formats/onnx/graph.cc
          formats/onnx/mlps.cc formats/onnx/onnx.cc formats/onnx/positions.cc
          formats/onnx/read_back.cc formats/onnx/target.cc source_tensors.cc
  LINKS quarry_hub quarry_quant_description ONNX::onnx_proto)

find_package(Parquet CONFIG REQUIRED)

# Of ONNX Runtime it takes only the headers, and loads a newer library at run time.
quarry_program(quarry-stage
  SOURCES calibrate/calibrate.cc calibrate/documents.cc calibrate/parquet.cc check/check.cc
          check/range.cc fetch/fetch.cc forward/forward.cc hidden.cc job_weights.cc main.cc
          onnx/export.cc onnx/join.cc onnx/weights.cc pack/pack.cc sample/sample.cc
          score/runtime.cc score/score.cc tune/tune.cc
  LINKS quarry_formats quarry_quant quarry_stage_host quarry_tokenizer Parquet::parquet_shared
        ${CMAKE_DL_LIBS})
