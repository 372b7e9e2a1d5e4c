# Every format from two tunings. All but MLC have 16 levels in groups of 32; MLC has 15.
model: HuggingFaceTB/SmolLM2-135M-Instruct
quantize:
  scheme: W4A16
  group_size: 32
calibration:
  samples: 32
outputs:
  - auto_round
  - gptq
  - awq
  - compressed_tensors
  - onnx
  - {format: gguf, type: Q4_0}
  - {format: mlc, type: q4f16_1}
eval:
  samples: 8
