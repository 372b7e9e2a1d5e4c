# For onnxruntime-genai on a CPU, with mtp.onnx beside the model. The weights are tuned; with
# `method: rtn` they are only rounded, as the Python builder does.
model: Qwen/Qwen3.5-4B
quantize:
  method: auto
  group_size: 32
outputs:
  - {format: onnx, provider: cpu, precision: int4, accuracy_level: 4}
