"""Ready variants. Each reads like its formula; importing a module registers its names."""

from flexattn_zoo.variants.catalog.basic import (
    block_causal,
    block_diffusion,
    causal,
    chunked,
    full,
    padding,
    prefix_lm,
)
from flexattn_zoo.variants.catalog.branches import shared_prefix, speculative_tree
from flexattn_zoo.variants.catalog.distance import (
    alibi,
    graph_distance,
    kerple_log,
    kerple_power,
    sandwich,
    t5_bias,
)
from flexattn_zoo.variants.catalog.given import bias, block_lists, dense_mask
from flexattn_zoo.variants.catalog.grids import natten, sliding_tile
from flexattn_zoo.variants.catalog.heads import on_heads, per_head
from flexattn_zoo.variants.catalog.logits import forget_gate, position_temperature, sinks, softcap
from flexattn_zoo.variants.catalog.multimodal import (
    flamingo,
    image_spans,
    video_spatial,
    video_temporal,
)
from flexattn_zoo.variants.catalog.packing import documents
from flexattn_zoo.variants.catalog.routed import moba, routed_subset, same_expert
from flexattn_zoo.variants.catalog.windows import (
    bidirectional_window,
    bigbird,
    dilated_window,
    longformer,
    sliding_window,
    sparse_fixed,
    sparse_strided,
    streaming_llm,
)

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
