title: The headline suite, for an H100
device: cuda
all: {tokens: 16384, shape: 32/8x128, dtype: bfloat16, documents: "lognormal:2048:1.3:65536"}
sweeps:
  - variants:
      causal: causal()
      window: sliding_window(1024)
      documents: documents(causal())
      prefix-lm: prefix_lm(2048)
    contenders: [auto, flex, sdpa-cudnn, sdpa-flash, varlen, te-fused, sdpa-dense, stock-flex]
  - variants: {alibi: causal() & alibi()}  # as a dense bias it would take 17 GB
    contenders: [auto, flex, te-fused, stock-flex]
  - variants: {fresh-documents: documents(causal())}
    fresh: true
    contenders: [auto, flex, varlen, te-fused, stock-flex]
  - variants: {window-tuned: sliding_window(1024)}  # max-autotune takes minutes, so one case only
    contenders: [flex, stock-flex-tuned]
targets:
  - goal: auto, speed against the fastest peer
    figure: total_ms
    rows: {case: [causal, window, documents, prefix-lm, alibi], contender: auto}
    against: {contender: [sdpa-cudnn, sdpa-flash, varlen, te-fused, sdpa-dense, stock-flex]}
    speedup: true
    at_least: 0.97
  - goal: flex, speed against stock flex, geometric mean over window, documents, prefix-LM and ALiBi
    figure: total_ms
    rows: {case: [window, documents, prefix-lm, alibi], contender: flex}
    against: {contender: stock-flex}
    speedup: true
    combine: geomean
    at_least: 1.15
  - goal: A step on fresh documents, planning included, speed against stock flex
    figure: step_ms
    rows: {case: fresh-documents, contender: auto}
    against: {contender: stock-flex}
    speedup: true
    at_least: 1.3
