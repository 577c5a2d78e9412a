"""The variants of a comparison: which can be scored, and how each gets into the model."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from flexattn_zoo import hf
from flexattn_zoo.config import Config
from flexattn_zoo.hf import with_flex_attention
from flexattn_zoo.planning.plan import plan
from flexattn_zoo.variants.algebra import DOCUMENT_IDS
from flexattn_zoo.variants.catalog import causal

BASELINE = "Model's own attention"


@dataclass
class Entrant:
    name: str
    config: Config | str  # the baseline has the name of transformers' implementation
    checkpoint: str | None = None

    def enter(self, model: Any) -> None:
        with_flex_attention(model, causal())  # or the last variant's parameters would stay
        if isinstance(self.config, str):
            model.set_attn_implementation(self.config)
            return
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # untrained parameters are the same each time
            with_flex_attention(model, self.config, checkpoint=self.checkpoint)

    def new_cache(self, model: Any) -> Any:
        """The one that `generate` would use; with None, the model makes its own."""
        return None if isinstance(self.config, str) else hf.ShrinkingCache(model)

    def untrained(self, model: Any, folder: str) -> list[str]:
        """Its parameters that neither the model nor its folder has. It keeps those that do."""
        self.enter(model)
        paths = (path.partition(".flex_attention.") for path, _ in model.named_parameters())
        names = sorted({name for _, _, name in paths if name})
        if names and not isinstance(self.config, str):
            with contextlib.suppress(ValueError):
                with_flex_attention(model, self.config, checkpoint=folder)
                self.checkpoint, names = folder, []
        return names


def refuse_data(config: Config) -> None:
    for variant in config.variants:
        if names := sorted(variant.data_names() - {DOCUMENT_IDS}):
            raise ValueError(
                f"{variant} reads the data {names[0]!r}, which a text does not give; make it an "
                "argument, or choose a variant that reads positions alone"
            )


def vet(config: Config, context: int, heads: int) -> tuple[Config, list[str]]:
    """What of `config` applies, with notes. A variant that sees what it predicts is refused."""
    unset = {key: getattr(Config, key) for key in ("layout", "exchange", "overlap", "compile")}
    notes = [
        f"{key} is a setting of Megatron's, and plays no part here"
        for key, default in unset.items()
        if getattr(config, key) != default
    ]
    idle = []
    for variant in config.variants:
        cuts = [0, context] if variant.reads_documents else None
        planned = plan(variant, context, heads=heads, cu_seqlens=cuts)
        if planned.sees_future:
            raise ValueError(
                f"{variant} lets tokens see later ones, so its perplexity would mean nothing; "
                "join it with causal()"
            )
        is_mask = all(term.kind == "mask" for term in variant.terms())
        idle.append(is_mask and planned.planned.pairs == heads * context * (context + 1) // 2)
    if all(idle) and set(config.variants) != {causal()}:
        notes.append(f"equals causal() at {context:,} tokens; try a longer --context")
    return replace(config, **unset), notes
