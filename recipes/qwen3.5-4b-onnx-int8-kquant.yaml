# For onnxruntime-genai on a CPU, with mtp.onnx beside the model. Needs no calibration data.
model: Qwen/Qwen3.5-4B
quantize:
  method: kquant
  group_size: 32
  symmetric: false
outputs:
  - {format: onnx, provider: cpu, precision: int8, accuracy_level: 4}
eval:
  samples: 8
  tokens: 512
