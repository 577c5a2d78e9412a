# Five local layers, then a global one. This is the text model; with images, the layers are
# `image_spans() & bidirectional_window(1023)` and `image_spans()`.
variant:
  - sliding_window(1024)
  - sliding_window(1024)
  - sliding_window(1024)
  - sliding_window(1024)
  - sliding_window(1024)
  - causal()

model:
  name: Gemma 3 27B
  source: google/gemma_pytorch, gemma/config.py
  heads: 32
  kv_heads: 16
  head_dim: 128
  layers: 62
  scale: 0.07715167498104596  # 1 / sqrt(168)
