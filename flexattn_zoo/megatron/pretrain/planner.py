"""From a data loader's batch, which is still on the host, to the plans of all layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.config import Config
from flexattn_zoo.megatron import batch as sharding
from flexattn_zoo.megatron import settings
from flexattn_zoo.megatron.boundaries import megatron_positions
from flexattn_zoo.megatron.inputs import PlannedSeqParams
from flexattn_zoo.megatron.microbatch import Microbatch
from flexattn_zoo.planning import tickets
from flexattn_zoo.runtime.fingerprint import Fingerprint, Opaque
from flexattn_zoo.variants.algebra import DOCUMENT_IDS


@dataclass(frozen=True)
class Documents:
    eod: int | None  # the token that ends each, if they are wanted and not given as cu_seqlens
    in_every_layer: bool = True  # or else only where the variant says `documents(...)`
    is_padded: bool = False  # each to a length that Megatron's zigzag can split


class Planner:
    def __init__(self, model: Any, config: Config, documents: Documents) -> None:
        self.model, self.megatron, self.documents = model, model.config, documents
        self.config = config
        self.device = next(model.parameters()).device
        group = model.pg_collection.cp
        self.group = group if group.size() > 1 else None
        sizes = self.megatron.hierarchical_context_parallel_sizes
        self.ranks_per_node = sizes[0] if "a2a+p2p" in (self.megatron.cp_comm_type or "") else 1
        self.variants = sharding.layer_variants(self.megatron, config)
        self.names = set().union(*(variant.data_names() for variant in self.variants))
        self.layout, native = settings.layout_for(self.megatron, config)
        self.is_native = self.group is None or self.layout == native
        self.needs_native = sharding.why_megatron_must_know_the_layout(model)
        if self.needs_native and not self.is_native:
            raise ValueError(
                f"With {self.needs_native}, tokens must stay in Megatron's order. Remove "
                f"`layout: {self.layout}` from the attention config."
            )
        self.latest: tuple[Any, Microbatch] | None = None  # of a batch that had no data
        self.is_unchecked = True  # that its ranks read the same batches

    def state(self) -> Any:
        """What the variants capture, to tell whether a plan is stale. None if that is unknown."""
        trace = Fingerprint()
        try:
            state = [trace.of_variant(variant) for variant in dict.fromkeys(self.variants)]
        except Opaque:
            return None
        return None if trace.tensors else state

    def plan(self, batch: Mapping[str, Any], state: Any) -> Microbatch:
        """Host work only, so a thread can do it."""
        (rows, length), fields = batch["tokens"].shape, self._fields(batch)
        if "cu_seqlens" in fields:  # Megatron puts such rows end to end
            rows, length = 1, rows * length
        is_constant = state is not None and not (fields["data"] or "cu_seqlens" in fields)
        if is_constant and self.latest and self.latest[0] == (rows, length, state):
            return self.latest[1]
        sizes = rows, self.megatron.num_attention_heads, length, length
        microbatch = Microbatch(*sizes, self.device, self.group, **fields)
        variants = [microbatch.within_documents(variant) for variant in self.variants]
        layout: str | Tensor = self.layout
        if self.group and self.is_native:
            layout = megatron_positions(self.layout, self._splits(microbatch), self.group.size())
        # Padding would count in a router's losses, and outgrow buffers that Megatron has sized.
        sharding.plan_layers(microbatch, variants, layout, self.megatron, self.config, pads=False)
        for variant, plan in microbatch.plans.items():
            microbatch.sees_future(variant)
            if self.group:
                plan.for_rank(self.group.rank(), self.ranks_per_node)
        if is_constant:
            self.latest = (rows, length, state), microbatch
        return microbatch

    def _fields(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        tokens, bounds = batch["tokens"], batch.get("cu_seqlens")
        if missing := sorted(self.names - set(batch) - {DOCUMENT_IDS}):
            raise ValueError(
                f"The variant reads the data {', '.join(map(repr, missing))}, and this dataset's "
                f"batches hold only {', '.join(map(repr, batch))}."
            )
        data = {name: batch[name] for name in self.names & set(batch)}
        if bounds is not None:
            starts = torch.arange(len(tokens))[:, None] * tokens.shape[1]
            cu_seqlens = (batch.get("cu_seqlens_padded", bounds).long() + starts).unique()
            for name, x in data.items():
                data[name] = x.flatten(0, 1)[None] if x.shape[:2] == tokens.shape else x
            return {"data": data, "cu_seqlens": cu_seqlens}
        if self.documents.eod is not None and DOCUMENT_IDS not in data:
            ends = tokens == self.documents.eod
            data[DOCUMENT_IDS] = ends.cumsum(1) - ends.long()
        return {"data": data, "is_packed": self.documents.in_every_layer}

    def _splits(self, microbatch: Microbatch) -> list[int]:
        """The bounds of the parts that are each dealt to all ranks."""
        bounds = microbatch.cu_seqlens
        if bounds is None or not (self.documents.is_padded or self.needs_native):
            return [0, microbatch.q_len]
        if not self.documents.is_padded:
            raise ValueError(
                f"With {self.needs_native} under context parallelism, Megatron needs each packed "
                "document padded, and this dataset's are not. Use --reset-attention-mask instead."
            )
        return bounds.tolist()

    def model_inputs(self, microbatch: Microbatch, has_mask: bool) -> dict[str, Any]:
        """The arguments that take the plans to every layer, and to its recomputation."""
        bounds = microbatch.cu_seqlens
        if bounds is None and has_mask and self.needs_native:
            raise ValueError(
                f"With {self.needs_native}, the plans travel as attention_mask, so the script "
                "cannot pass one of its own. Say what it hides in the variant."
            )
        if bounds is None and self.is_native and not has_mask:
            # Given any `packed_seq_params`, Mamba and multi-token prediction would expect bounds.
            planned = PlannedSeqParams(qkv_format="sbhd", microbatch=microbatch)
            return {"attention_mask": tickets.issue(planned)}
        if self.needs_native:
            assert bounds is not None
            fields = sharding.packed_format(bounds.tolist(), self.device)
        else:  # Megatron's RoPE ignores position_ids, and restarts only in packed documents
            ids = torch.arange(microbatch.q_len).expand(microbatch.rows, -1)
            ids = ids if bounds is None else sharding.positions_in_documents(microbatch)[0]
            fields = sharding.following_positions(self.model, ids, microbatch.own, self.device)
        return {"packed_seq_params": PlannedSeqParams(microbatch=microbatch, **fields)}
