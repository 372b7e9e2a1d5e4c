# A mixture of 256 experts at 4 bits. Each block's experts are tuned in groups, side by side, and no
# job holds a whole block. The shared experts take every token and are small, so they get 8 bits.
model: Qwen/Qwen3.6-35B-A3B
quantize:
  scheme: W4A16
  overrides:
    - {layers: "*.shared_expert.*", scheme: W8A16}
calibration:
  samples: 128
  tokens: 2048
outputs:
  - format: auto_round
  - format: compressed_tensors
