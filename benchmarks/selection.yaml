title: Learned selection on a CPU
kind: tasks
device: cpu
threads: 2
all: {shape: 8x64, dtype: float32}
sweeps:
  - variants: [dsa, nsa]
    tokens: 16384
    repeats: 3
    memory: false
    contenders: {dsa: [auto, sdpa-default, dense-mask], nsa: [auto]}
    together: true
  - variants: {dsa-one-key-head: dsa}
    tokens: 16384
    shape: 8/1x64
    repeats: 3
    memory: false
    contenders: [auto, sdpa-default]
  - variants: {dsa-memory: dsa, nsa-memory: nsa}
    tokens: [16384, 65536]
    repeats: 1
    contenders: [auto]
targets:
  - goal: Speed against causal SDPA
    figure: total_ms
    rows: {case: [dsa, nsa], contender: auto}
    against: {case: dsa, contender: sdpa-default}
    speedup: true
    at_least: 3
  - goal: DSA with one key head, speed against causal SDPA
    figure: total_ms
    rows: {case: dsa-one-key-head, contender: auto}
    against: {contender: sdpa-default}
    speedup: true
    at_least: 3
  - goal: DSA, speed against a dense mask
    figure: total_ms
    rows: {case: dsa, contender: auto}
    against: {contender: dense-mask}
    speedup: true
    at_least: 5
  # "Linear" is read as: within a quarter.
  - goal: Memory per token at four times the length
    figure: peak_mb
    per: tokens
    rows: {case: [dsa-memory, nsa-memory], tokens: 65536}
    against: {tokens: 16384}
    at_most: 1.25
