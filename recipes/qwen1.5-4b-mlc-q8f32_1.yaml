# For MLC-LLM, which needs q8f32_1 registered first (docs/mlc.md). The weights are rounded as its
# own converter rounds them; with `method: auto` they are tuned.
model: Qwen/Qwen1.5-4B-Chat
quantize:
  method: rtn
outputs:
  - {format: mlc, type: q8f32_1}
