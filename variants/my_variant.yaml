# make run ARGS="--config variants/my_variant.yaml"
imports: [my_variant.py]

# The layers take turns. The second also sees every earlier newline (byte 10) of its document.
variant:
  - sliding_window(128) & learned_decay()
  - (sliding_window(128) | landmarks(token=10)) & learned_decay()

layout: balanced
