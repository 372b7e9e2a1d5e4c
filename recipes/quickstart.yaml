# A real model, tuned and scored in a few minutes on two cores. The model writes its own
# calibration text, so nothing else is downloaded.
model: HuggingFaceTB/SmolLM2-135M-Instruct
quantize:
  scheme: W4A16
calibration:
  data: self
  samples: 64
  tokens: 256
eval:
  samples: 16
