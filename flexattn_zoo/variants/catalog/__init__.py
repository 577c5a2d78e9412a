"""Ready variants. Each reads like its formula; importing a module registers its names."""

# ruff: noqa: F403, F405

from flexattn_zoo.variants.catalog.basic import *
from flexattn_zoo.variants.catalog.branches import *
from flexattn_zoo.variants.catalog.distance import *
from flexattn_zoo.variants.catalog.given import *
from flexattn_zoo.variants.catalog.grids import *
from flexattn_zoo.variants.catalog.heads import *
from flexattn_zoo.variants.catalog.logits import *
from flexattn_zoo.variants.catalog.multimodal import *
from flexattn_zoo.variants.catalog.packing import *
from flexattn_zoo.variants.catalog.routed import *
from flexattn_zoo.variants.catalog.windows import *

__all__ = [
    "alibi",
    "bias",
    "bidirectional_window",
    "bigbird",
    "block_causal",
    "block_diffusion",
    "block_lists",
    "causal",
    "chunked",
    "dense_mask",
    "dilated_window",
    "documents",
    "flamingo",
    "forget_gate",
    "full",
    "graph_distance",
    "image_spans",
    "kerple_log",
    "kerple_power",
    "longformer",
    "moba",
    "natten",
    "on_heads",
    "padding",
    "per_head",
    "position_temperature",
    "prefix_lm",
    "prefix_tree",
    "routed_subset",
    "same_expert",
    "sandwich",
    "shared_prefix",
    "sinks",
    "sliding_tile",
    "sliding_window",
    "softcap",
    "sparse_fixed",
    "sparse_strided",
    "speculative_tree",
    "streaming_llm",
    "t5_bias",
    "video_spatial",
    "video_temporal",
]
