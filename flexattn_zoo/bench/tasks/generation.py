"""`generate` with `streaming_llm` in a transformers model, beside the model's own SDPA."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import hf
from flexattn_zoo.bench.case import Case, Row, Shape, Skip, Wrong
from flexattn_zoo.variants.catalog import streaming_llm

FIRST, WINDOW = 4, 512
TIMED = 64  # the last tokens
PROMPT, LAYERS, VOCABULARY = 16, 4, 1024


class Streaming:
    """A Llama with random weights. SDPA's timed tokens see `WINDOW` keys on average."""

    def __init__(self, case: Case, device: torch.device) -> None:
        try:
            import transformers
        except ModuleNotFoundError:
            raise Skip("it needs transformers") from None
        if case.tokens <= PROMPT + TIMED:
            raise Skip(f"it needs more than {PROMPT + TIMED} tokens")
        heads, kv_heads, dim, _ = Shape.parse(case.shape)
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=heads * dim,
            intermediate_size=4 * heads * dim,
            num_hidden_layers=LAYERS,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            max_position_embeddings=case.tokens + WINDOW,
            eos_token_id=None,
        )
        torch.manual_seed(0)
        self.model = transformers.LlamaForCausalLM(config).to(device, getattr(torch, case.dtype))
        self.prompt = torch.randint(VOCABULARY, (case.batch, PROMPT)).to(device)
        self.tokens = case.tokens

    def checked(self, row: Row) -> Callable[[], Any]:
        if row["contender"] not in ("auto", "sdpa-default"):
            raise Skip("it is another task's contender")
        model, is_ours = copy.deepcopy(self.model).eval(), row["contender"] == "auto"
        if is_ours:
            hf.with_flex_attention(model, streaming_llm(FIRST, WINDOW))
        length = self.tokens - TIMED if is_ours else WINDOW - TIMED // 2
        empty = hf.ShrinkingCache(model) if is_ours else None
        start = _generated(model, self.prompt, length - PROMPT, cache=empty)

        def step(**options: Any) -> Any:
            cache = copy.copy(start.cache)  # a layer replaces its tensors, and never writes to them
            cache.layers = [copy.copy(layer) for layer in cache.layers]
            return _generated(model, start.sequences, TIMED, cache=cache, **options)

        last = step(output_logits=True)
        held = (x for layer in last.cache.layers for x in (layer.keys, layer.values))
        row["cache_mb"] = sum(x.untyped_storage().nbytes() for x in held) / 1e6
        with torch.no_grad():
            want = model(last.sequences[:, :-1], use_cache=False, logits_to_keep=TIMED).logits
        error = ((torch.stack(last.logits, 1) - want).abs().max() / want.abs().max()).item()
        if not error <= max(8 * torch.finfo(want.dtype).eps, 1e-4):
            raise Wrong(f"the last logits differ from a pass with no cache by {error:.2g}")
        row["error"] = error
        return step


def _generated(model: Any, ids: Tensor, count: int, **options: Any) -> Any:
    options |= {"attention_mask": torch.ones_like(ids), "return_dict_in_generate": True}
    return model.generate(ids, max_new_tokens=count, do_sample=False, **options)
