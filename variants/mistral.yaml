# Every layer has a window.
variant: sliding_window(4096)

model:
  name: Mistral 7B v0.1
  source: transformers' MistralConfig
  heads: 32
  kv_heads: 8
  head_dim: 128
  layers: 32
