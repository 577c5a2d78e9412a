title: Context-parallel layouts, judged from their plans
kind: layouts
device: cpu
threads: 2
all: {tokens: 131072, ranks: 8, documents: "lognormal:2048:1.3:65536", repeats: 3}
sweeps:
  - variants: {documents: documents(causal())}
    packs: 8
  - variants: {window: sliding_window(4096), causal: causal()}
    contenders: [balanced, zigzag, contiguous, torch-head-tail, torch-ptrr]
  - variants: {long-documents: documents(causal())}
    tokens: 1048576
    ranks: 64
    contenders: [balanced]
targets:
  - goal: Documents, imbalance on the worst of 8 packs
    figure: worst_imbalance
    rows: &documents {case: documents, contender: balanced}
    at_most: 1.03
  - goal: Documents, mean traffic as a share of an all-gather's
    figure: traffic
    rows: *documents
    at_most: 0.20
  - goal: Window of 4,096, imbalance
    figure: imbalance
    rows: &window {case: window, contender: balanced}
    at_most: 1.03
  - goal: Window of 4,096, traffic
    figure: traffic
    rows: *window
    at_most: 0.07
  - goal: Causal, imbalance
    figure: imbalance
    rows: &causal {case: causal, contender: balanced}
    at_most: 1.01
  - goal: Causal, traffic
    figure: traffic
    rows: *causal
    at_most: 0.76
  - goal: Documents, milliseconds to plan the slowest of 8 packs
    figure: worst_plan_ms
    rows: *documents
    at_most: 100
  - goal: Milliseconds to plan 1,048,576 tokens of documents on 64 ranks
    figure: plan_ms
    rows: {case: long-documents}
    at_most: 3000
