title: Statistics on a CPU
kind: tasks
device: cpu
threads: 2
all: {shape: 8x64, dtype: float32, contenders: [auto]}
sweeps:
  - variants: [statistics, forward]
    tokens: 16384
    repeats: 3
    memory: false
    together: true
  - variants: {statistics-memory: statistics}
    tokens: [8192, 32768]
    repeats: 1
targets:
  - goal: All scalar statistics against one forward pass
    figure: total_ms
    rows: {case: statistics}
    against: {case: forward}
    at_most: 3
  # "Linear" is read as: within a quarter.
  - goal: Memory per token at four times the length
    figure: peak_mb
    per: tokens
    rows: {case: statistics-memory, tokens: 32768}
    against: {tokens: 8192}
    at_most: 1.25
