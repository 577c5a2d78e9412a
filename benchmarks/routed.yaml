title: Routed attention on a CPU
device: cpu
threads: 2
imports: [unsorted.py]
all: {shape: 8x64, dtype: float32, repeats: 3, memory: false}
sweeps:
  - variants:
      regrouped: causal() & same_expert()
      unsorted: causal() & same_expert_unsorted()
    tokens: 8192
    data: {expert: "integers:8"}
    contenders: [auto]
    together: true
  - variants:
      moba: moba(512, 3)
      causal: causal()
    tokens: 16384
    repeats: 2
    contenders: {moba: [auto], causal: [sdpa-default]}
    together: true
targets:
  - goal: 8 random experts, speed against the same mask unsorted
    figure: total_ms
    rows: {case: regrouped}
    against: {case: unsorted}
    speedup: true
    at_least: 4
  - goal: moba(512, 3), speed against causal SDPA
    figure: total_ms
    rows: {case: moba, contender: auto}
    against: {case: causal, contender: sdpa-default}
    speedup: true
    at_least: 3
