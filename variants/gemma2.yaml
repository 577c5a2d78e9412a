# Local and global layers alternate, and both cap their scores.
variant:
  - sliding_window(4096) & softcap(50.0)
  - causal() & softcap(50.0)

model:
  name: Gemma 2 2B
  source: transformers' Gemma2Config
  heads: 8
  kv_heads: 4
  head_dim: 256
  layers: 26
