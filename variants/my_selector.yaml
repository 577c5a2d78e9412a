# make run ARGS="--config variants/my_selector.yaml"
imports: [my_selector.py]

# The layers take turns: a plain window, then a selector of your own.
variant:
  - sliding_window(128)
  - causal()
select:
  - none
  - {method: BestBlocks, count: 8, block: 16}

layout: balanced
