# Latent attention is plain causal attention once its keys and values are expanded.
variant: causal()

model:
  name: DeepSeek-V3
  source: transformers' DeepseekV3Config, with the YaRN factor of deepseek-ai/DeepSeek-V3
  heads: 128
  kv_heads: 128
  head_dim: 192  # 128 without RoPE and 64 with it
  v_head_dim: 128
  layers: 61
  scale: 0.1352337788608801  # (1 + 0.1 ln 40) ** 2 / sqrt(192)
