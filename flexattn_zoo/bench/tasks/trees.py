"""A training step on answers to one prompt, as a prefix tree and as separate sequences."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import backends, hf, trees
from flexattn_zoo.bench import gpt, hosting
from flexattn_zoo.bench.case import BACKENDS, Case, Row, Shape, Skip, Wrong


class Answers:
    """`tokens` is the prompt's length. There are `batch` answers, each an eighth as long."""

    def __init__(self, case: Case, device: torch.device) -> None:
        try:
            import transformers
        except ModuleNotFoundError:
            raise Skip("it needs transformers: pip install 'flexattn-zoo[hf]'") from None
        shape, generator = Shape.parse(case.shape), torch.Generator().manual_seed(0)
        self.prompt, answer = case.tokens, max(case.tokens // 8, 1)
        size = case.batch, self.prompt + answer
        self.sequences = torch.randint(gpt.VOCAB, size, generator=generator)
        self.sequences[:, : self.prompt] = self.sequences[0, : self.prompt].clone()
        self.advantages = torch.randn(case.batch, 1, generator=generator).to(device)
        config = transformers.LlamaConfig(
            vocab_size=gpt.VOCAB,
            hidden_size=shape.heads * shape.dim,
            intermediate_size=hosting.ffn_size(shape.heads * shape.dim),
            num_hidden_layers=gpt.LAYERS,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            max_position_embeddings=size[1],
            use_cache=False,
        )
        torch.manual_seed(0)
        self.model: Any = transformers.LlamaForCausalLM(config)
        self.model.to(device, getattr(torch, case.dtype))
        # It does all its work, and leaves every contender the same weights.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0)

    def checked(self, row: Row) -> Callable[[], Any]:
        name = row["contender"]
        if name == "sdpa-default":
            _ = self.expected
            return self._separately
        if name not in BACKENDS:
            raise Skip("it is another task's contender")
        step = functools.partial(self._as_tree, name)
        pairs = zip(step(), self.expected, strict=True)
        row["backend"] = backends.last_used()
        row["error"] = error = max(float((a - b).norm() / b.norm()) for a, b in pairs)
        if not error <= max(8 * torch.finfo(self.model.dtype).eps, 1e-4):
            raise Wrong(f"a gradient differs from that of separate sequences by {error:.2g}")
        return step

    @functools.cached_property
    def expected(self) -> list[Tensor]:
        return self._separately()

    def _as_tree(self, backend: str) -> list[Tensor]:
        hf.with_flex_attention(self.model, {"variant": "causal()", "backend": backend})
        tree = trees.pack_tree(self.sequences, device=self.model.device)
        inputs = {"position_ids": tree.position_ids, "flex_data": tree.data}
        log_probs = tree.log_probs(self.model(tree.input_ids, **inputs).logits)
        (torch.stack(log_probs)[:, self.prompt - 1 :] * self.advantages).sum().backward()
        return self._finished()

    def _separately(self) -> list[Tensor]:
        """A CPU is quickest with one sequence at a time, which fits its cache."""
        self.model.set_attn_implementation("sdpa")
        rows = 1 if self.advantages.is_cpu else len(self.sequences)
        parts = self.sequences.to(self.model.device).split(rows), self.advantages.split(rows)
        for ids, advantage in zip(*parts, strict=True):
            logits = self.model(ids, logits_to_keep=ids.shape[1] - self.prompt + 1).logits
            log_probs = logits[:, :-1].float().log_softmax(2).gather(2, ids[:, self.prompt :, None])
            (log_probs[..., 0] * advantage).sum().backward()
        return self._finished()

    def _finished(self) -> list[Tensor]:
        self.optimizer.step()
        grads = [parameter.grad for parameter in self.model.parameters()]
        self.optimizer.zero_grad()
        return grads
