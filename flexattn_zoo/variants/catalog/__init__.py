"""Ready variants. Each reads like its formula; importing a module registers its names."""

from flexattn_zoo.variants.catalog.basic import causal, chunked, full, prefix_lm, sliding_window
from flexattn_zoo.variants.catalog.distance import alibi
from flexattn_zoo.variants.catalog.given import bias, dense_mask
from flexattn_zoo.variants.catalog.logits import sinks, softcap
from flexattn_zoo.variants.catalog.packing import documents
from flexattn_zoo.variants.catalog.routed import moba, same_expert

__all__ = [
    "alibi",
    "bias",
    "causal",
    "chunked",
    "dense_mask",
    "documents",
    "full",
    "moba",
    "prefix_lm",
    "same_expert",
    "sinks",
    "sliding_window",
    "softcap",
]
