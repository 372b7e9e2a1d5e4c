# Every new Qwen model under 40B, in three formats. Put in your own organisation, and then:
#   quarry watch add recipes/nightly.yaml
schedule: "0 2 * * *"
time_zone: UTC
sources:
  - author: Qwen
    names: ["Qwen3*"]
    exclude: ["*-Base", "*Embedding*", "*Reranker*", "*Guard*"]
    max_weights: 40B
    licenses: [apache-2.0]
nightly_cap: 3
recipe:
  quantize:
    scheme: W4A16
  outputs:
    - auto_round
    - compressed_tensors
    - {format: gguf, type: Q4_K_M}
  publish:
    repo: my-org/{model}-{scheme}-{name}
    failed_logs: my-org/quarry-logs
families:
  # Every token passes through the shared expert, so it gets more bits.
  qwen3_5_moe:
    quantize:
      overrides:
        - {layers: "*.shared_expert.*", scheme: W8A16}
