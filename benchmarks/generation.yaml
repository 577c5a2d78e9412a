title: Generating with a shrinking cache on a CPU
kind: tasks
device: cpu
threads: 2
all: {shape: 8/2x64, dtype: float32, memory: false}
sweeps:
  - variants: [streaming]
    tokens: [1024, 8192]
    repeats: 9
    contenders: [auto, sdpa-default]
    together: true
targets:
  - goal: Time per token at 8,192 tokens, against SDPA at 512 keys
    figure: total_ms
    rows: {contender: auto, tokens: 8192}
    against: {contender: sdpa-default}
    at_most: 1.15
  # "Level" is read as: within a tenth.
  - goal: Time per token at 8,192 tokens, against 1,024
    figure: total_ms
    rows: {contender: auto, tokens: 8192}
    against: {tokens: 1024}
    at_most: 1.1
  - goal: Cache at 8,192 tokens, against 1,024
    figure: cache_mb
    rows: {contender: auto, tokens: 8192}
    against: {tokens: 1024}
    at_most: 1
