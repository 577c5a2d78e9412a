title: Prefix trees on a CPU
kind: tasks
device: cpu
threads: 2
all: {shape: 8x64, dtype: float32}
sweeps:
  - variants: [answers]
    tokens: 2048
    batch: 8
    repeats: 3
    memory: false
    contenders: [auto, sdpa-default]
targets:
  - goal: A training step, speed against separate sequences
    figure: total_ms
    rows: {case: answers, contender: auto}
    against: {contender: sdpa-default}
    speedup: true
    at_least: 3.5
