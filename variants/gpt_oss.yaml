# Local and global layers alternate, and every head of each learns a sink.
variant:
  - sliding_window(128) & sinks()
  - causal() & sinks()

model:
  name: gpt-oss-120b
  source: transformers' GptOssConfig
  heads: 64
  kv_heads: 8
  head_dim: 64
  layers: 36
