find_package(ONNX CONFIG REQUIRED)
# Its package's own config would link every backend too.
find_library(GGML_BASE ggml-base REQUIRED)
find_path(GGML_INCLUDES gguf.h REQUIRED)

quarry_library(quarry_formats
  SOURCES abilities.cc formats/auto_round/auto_round.cc formats/awq/awq.cc
          formats/checkpoint/checkpoint_format.cc formats/checkpoint/gptq_layout.cc
          formats/checkpoint/modules.cc formats/checkpoint/plan.cc formats/checkpoint/shards.cc
          formats/checkpoint/layout.cc formats/checkpoint/read_back.cc formats/checkpoint/tiling.cc
          formats/compressed_tensors/compressed_tensors.cc formats/compressed_tensors/layout.cc
          formats/format.cc formats/gguf/contents.cc
          formats/gguf/entries.cc formats/gguf/gguf.cc formats/gguf/header.cc
          formats/gguf/mix.cc formats/gguf/model_keys.cc formats/gguf/tokenizer_keys.cc
          formats/gguf/types.cc formats/gptq/gptq.cc formats/mlc/chat_config.cc
          formats/mlc/conversation.cc formats/mlc/mlc.cc formats/mlc/rounding.cc
          formats/mlc/tensor_cache.cc formats/mlc/types.cc formats/onnx/attention.cc
          formats/onnx/builder.cc formats/onnx/content.cc formats/onnx/decoder.cc
          formats/onnx/delta_net.cc formats/onnx/files.cc formats/onnx/genai_config.cc
          formats/onnx/graph.cc formats/onnx/mlps.cc formats/onnx/onnx.cc formats/onnx/positions.cc
          formats/onnx/plan.cc formats/onnx/read_back.cc formats/onnx/target.cc formats/range.cc
          formats/table/encoding.cc formats/table/entry.cc formats/table/read_back.cc
          formats/table/runtime.cc formats/table/table_format.cc source_tensors.cc
  LINKS quarry_hub quarry_quant_description quarry_row_kernels ONNX::onnx_proto ${GGML_BASE})
target_include_directories(quarry_formats SYSTEM PUBLIC ${GGML_INCLUDES})

find_package(Parquet CONFIG REQUIRED)

# Of ONNX Runtime it takes only the headers, and loads a newer library at run time.
quarry_library(quarry_data
  SOURCES calibrate/data_file.cc calibrate/documents.cc calibrate/parquet.cc calibrate/rows.cc
          questions/layouts.cc
  LINKS quarry_hub quarry_tokenizer Parquet::parquet_shared)

quarry_program(quarry-stage
  SOURCES adopt/adopt.cc calibrate/calibrate.cc calibrate/chats.cc check/check.cc check/range.cc device.cc
          forward/eval.cc forward/forward.cc hidden.cc job_weights.cc main.cc onnx/export.cc onnx/join.cc
          onnx/weights.cc pack/pack.cc questions/encoder.cc questions/forest.cc
          questions/passage.cc questions/questions.cc sample/sample.cc score/head.cc
          score/predict.cc score/runtime.cc score/score.cc sensitivity/sensitivity.cc
          summarize/statistics.cc summarize/summarize.cc table/export.cc table/join.cc
          tune/measure.cc tune/tune.cc
  LINKS quarry_formats quarry_quant quarry_stage_host quarry_chat_template quarry_data ${CMAKE_DL_LIBS})
