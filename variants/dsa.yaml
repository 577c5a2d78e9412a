# DeepSeek Sparse Attention with a small indexer: make run ARGS="--config variants/dsa.yaml"
variant: causal()
select:
  method: dsa
  count: 256  # keys that each query reads; DeepSeek-V3.2 has 2048
  heads: 4  # of the indexer; 64 there
  dim: 32  # 128 there
  loss: sparse
  loss_weight: 0.1
layout: balanced
