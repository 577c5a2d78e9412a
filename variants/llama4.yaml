# Three chunked layers, then a global one. The model gives only the chunked layers RoPE.
# transformers' Llama 4 applies the temperature itself: load it with attn_temperature_tuning=False.
variant:
  - chunked(8192)
  - chunked(8192)
  - chunked(8192)
  - causal() & position_temperature(8192, strength=0.1)

model:
  name: Llama 4 Scout
  source: transformers' Llama4TextConfig
  heads: 40
  kv_heads: 8
  head_dim: 128
  layers: 48
