# A real model, tuned and scored in about a minute on two cores. The model writes its own
# calibration text, so nothing else is downloaded. For a better model, remove `samples` and `tokens`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
quantize:
  scheme: W4A16
calibration:
  data: self
  samples: 32
  tokens: 128
eval:
  samples: 16
