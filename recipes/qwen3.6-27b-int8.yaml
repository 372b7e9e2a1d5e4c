# A hybrid model at 8 bits, with AutoRound's longest tuning. Linear attention stays in float, and is
# computed once for each block, not at every step. The MTP block is tuned like the others, and the
# vision tower is carried over.
model: Qwen/Qwen3.6-27B
quantize:
  method: autoround
  scheme: W8A16
  iterations: 1000
  # At 8 bits there is little error to make up for, so all 64 blocks can be tuned side by side.
  chain: 1
  skip: ["*.linear_attn.*"]
calibration:
  samples: 128
  tokens: 2048
outputs:
  - format: auto_round
