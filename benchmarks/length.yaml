title: Long sequences on a CPU
device: cpu
threads: 2
all: {dtype: float32, contenders: [tiled], repeats: 2}
sweeps:
  - variants: {window: sliding_window(512), documents: documents(causal())}
    tokens: [8192, 81920]
    shape: 8x64
    together: true
  - variants: {window-alibi: sliding_window(512) & alibi()}
    tokens: 131072
    shape: 1x64
targets:
  # "In proportion to the visible pairs" is read as: within a quarter.
  - goal: Time per visible pair at ten times the length
    figure: total_ms
    per: pairs
    rows: {tokens: 81920}
    against: {tokens: 8192}
    at_most: 1.25
  - goal: Memory per visible pair at ten times the length
    figure: peak_mb
    per: pairs
    rows: {tokens: 81920}
    against: {tokens: 8192}
    at_most: 1.25
  - goal: Window with ALiBi at 131,072 tokens, MB above the inputs
    figure: peak_mb
    rows: {case: window-alibi}
    at_most: 1000
