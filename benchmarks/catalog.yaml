title: The rest of the catalog against stock flex, for an H100
device: cuda
sweeps:
  # The h100 suite has causal, sliding_window and documents. Stock flex has no sinks and no moba.
  - variants:
      alibi: causal() & alibi()
      softcap: causal() & softcap(50.0)
      prefix_lm: prefix_lm(2048)
      chunked: chunked(2048)
      streaming_llm: streaming_llm(4, 1024)
      bidirectional_window: bidirectional_window(512)
      full: full()
      padding: causal() & padding(12800)
      block_causal: block_causal(512)
      block_diffusion: block_diffusion(32)
      shared_prefix: shared_prefix()
      prefix_tree: prefix_tree() & causal()
      image_spans: image_spans()
      natten: natten([-1, 128], 13)
      sliding_tile: sliding_tile([-1, 128], 48, 16)
      per_head: per_head(sliding_window(1024), causal())
      on_heads: (on_heads([0]) & causal()) | streaming_llm(4, 1024)
      same_expert: causal() & same_expert()
      routed_subset: causal() & routed_subset()
      forget_gate: causal() & forget_gate()
      t5_bias: t5_bias()
      position_temperature: causal() & position_temperature(1024)
      longformer: longformer(512)
      bigbird: bigbird(128)
      dilated_window: dilated_window(1024, 4)
      sparse_fixed: sparse_fixed(128, 8)
      sparse_strided: sparse_strided(128)
      block_lists: block_lists
      flamingo: flamingo
      speculative_tree: speculative_tree
      video_spatial: video_spatial(1000, 4, text=384)
      video_temporal: video_temporal(1000, 64, text=384)
      kerple_log: causal() & kerple_log()
      kerple_power: causal() & kerple_power()
      sandwich: causal() & sandwich()
      dense_mask: dense_mask()
      bias: bias()
      graph_distance: graph_distance(8)
    tokens: 16384
    shape: 16/4x128
    dtype: bfloat16
    data: {values: normal}  # one bias for all heads
    contenders: [auto, stock-flex]
    repeats: 7
    memory: false
targets:
  - goal: The catalog, speed against stock flex, geometric mean
    figure: wall_ms
    rows: {contender: auto}
    against: {contender: stock-flex}
    speedup: true
    combine: geomean
    at_least: 1.1
  - goal: The catalog, speed against stock flex, slowest entry
    figure: wall_ms
    rows: {contender: auto}
    against: {contender: stock-flex}
    speedup: true
    combine: min
    at_least: 1
