title: Every score change of the catalog, on a window of 512, on a CPU
device: cpu
threads: 2
sweeps:
  - variants:
      mask-alone: sliding_window(512)
      alibi: sliding_window(512) & alibi()
      softcap: sliding_window(512) & softcap(50.0)
      sandwich: sliding_window(512) & sandwich()
      position_temperature: sliding_window(512) & position_temperature(1024)
      bias: sliding_window(512) & bias()
      sinks: sliding_window(512) & sinks()
      t5_bias: sliding_window(512) & t5_bias()
      kerple_log: sliding_window(512) & kerple_log()
      kerple_power: sliding_window(512) & kerple_power()
      graph_distance: sliding_window(512) & graph_distance(8)
      forget_gate: sliding_window(512) & forget_gate()
    tokens: 8192
    shape: 8x64
    dtype: float32
    data: {values: normal}  # one bias for all heads
    learned: [log_forget]
    contenders: [auto]
    repeats: 3
    memory: false
    together: true
targets:
  - goal: Time against the mask alone
    figure: total_ms
    rows: {case: [alibi, softcap, sandwich, position_temperature, bias]}
    against: {case: mask-alone}
    at_most: 2
  - goal: Time against the mask alone, learnable
    figure: total_ms
    rows: {case: [sinks, t5_bias, kerple_log, kerple_power, graph_distance, forget_gate]}
    against: {case: mask-alone}
    at_most: 2.5
