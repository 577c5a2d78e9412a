# ALiBi takes the place of position embeddings.
variant: causal() & alibi()

model:
  name: BLOOM 176B
  source: BigScience's training scripts, and transformers' BloomModel
  heads: 112
  kv_heads: 112
  head_dim: 128
  layers: 70
