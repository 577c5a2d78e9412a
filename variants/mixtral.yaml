# Mistral's sizes without its window. The experts are in the MLP and leave attention alone.
variant: causal()

model:
  name: Mixtral 8x7B
  source: transformers' MixtralConfig
  heads: 32
  kv_heads: 8
  head_dim: 128
  layers: 32
