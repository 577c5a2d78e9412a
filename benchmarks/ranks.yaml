title: Two single-thread CPU ranks against one
device: cpu
threads: 1
processes: 2
sweeps:
  - variants: {documents: documents(causal()), window: sliding_window(512)}
    tokens: 8192
    shape: 8x64
    dtype: float32
    contenders: [auto, balanced/needed, balanced/all_gather, zigzag/needed]
    repeats: 21
    memory: false
targets:
  - goal: Speed of two ranks against one
    figure: total_ms
    rows: {contender: balanced/needed}
    against: {contender: auto, ranks: 1}
    speedup: true
    at_least: 1.7
  - goal: Speed of the needed exchange against all_gather
    figure: total_ms
    rows: {contender: balanced/needed}
    against: {contender: balanced/all_gather}
    speedup: true
    at_least: 1
