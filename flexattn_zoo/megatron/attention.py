"""The core attention module that Megatron builds in each layer."""

import math
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn
from torch.distributed import ProcessGroup

import flexattn_zoo as fz
from flexattn_zoo.config import Config
from flexattn_zoo.functional import attend
from flexattn_zoo.parallel.functional import attend as attend_sharded
from flexattn_zoo.planning import tickets
from flexattn_zoo.runtime.arguments import checked_call
from flexattn_zoo.variants.algebra import DOCUMENT_IDS

from . import record, settings
from .inputs import Call, Cross, find_microbatch, queries_only
from .microbatch import Microbatch, may_change
from .settings import SINKS

_TE_STATE = "_extra_state"
# The number of this pipeline stage's first layer, and of its first with each variant. They are kept
# by the id of our config, since Megatron may give each layer a copy of its own.
_first_layers: dict[int, dict[fz.Variant | None, int]] = {}


@dataclass
class Step:
    """What one call needs besides Q, K and V. Given it, `forward` traces into one graph."""

    plan: Any
    variant: fz.Variant  # as planned
    microbatch: Microbatch
    group: ProcessGroup | None
    node_groups: tuple[ProcessGroup, ProcessGroup] | None
    data: dict[str, Tensor] | None
    params: dict[str, Tensor]  # those that the module's own do not stand for as they are
    dropout_p: float
    dropout_seed: Tensor | None
    thd: bool


class FlexCoreAttention(MegatronModule):
    """Takes the place of `DotProductAttention`; `with_flex_attention` puts it there."""

    prepared: Step | None = None  # set around a call by a caller that ran `prepare` itself
    is_followed = False  # by its layer's cross-attention
    latest_queries: Any = None  # that one's `packed_seq_params`
    keys_per_query: list[float] | None = None  # in each call, while someone counts FLOPs
    selects = False  # which keys to read
    reads_at_most: int | None = None  # of them, about

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,  # MLA's; the tensors tell it as well
        cp_comm_type: str | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        *,
        attention_config: Config,
        replaces_te: bool = False,
        has_whole_keys: bool = False,
    ) -> None:
        super().__init__(config=config)
        settings.refuse_unsupported(config, attention_config)
        groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups(["tp", "cp", "hcp"])
        self.tp_group, self.cp_group = groups.tp, groups.cp
        self.attention_config, self.replaces_te = attention_config, replaces_te
        self.layer_number, self.attn_mask_type = layer_number, attn_mask_type
        self.cross = None
        if attention_type == "cross":
            self.cross = Cross(
                settings.offset_for_cross(config, attn_mask_type.name), has_whole_keys
            )
        self.variant = settings.layer_variant(config, attention_config, layer_number)
        self.backend = attention_config.backend
        self.exchange = settings.exchange_for(attention_config, cp_comm_type)
        self.node_groups = settings.node_groups_for(config, cp_comm_type, groups)
        self.layout, self.native_layout = settings.layout_for(config, attention_config)
        self.scale = softmax_scale
        head_size = k_channels or config.kv_channels
        settings.warn_of_another_scale(attention_config, softmax_scale or head_size**-0.5)
        self.dropout_p = (
            config.attention_dropout if attention_dropout is None else attention_dropout
        )
        self.num_heads = config.num_attention_heads
        self.local_heads = self.num_heads // self.tp_group.size()
        self.head_offset = self.local_heads * self.tp_group.rank()
        self.tracks_logits = config.qk_clip or config.log_max_attention_logit
        self.current_max_attn_logits: Tensor | None = None  # QK clipping reads and resets it
        self._add_parameters()
        self.compared_in: set[str] = set()  # names of groups

    def _add_parameters(self) -> None:
        config = self.config
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        self.names: dict[str, str] = {}
        self.head_dims: dict[str, int] = {}
        for key, declared in self.variant.params().items():
            name = self.names[key] = "softmax_offset" if key == SINKS else key
            value = declared.create(self.num_heads, self.head_offset, self.local_heads)
            value = value.detach().to(device=device, dtype=config.params_dtype)
            if declared.head_dim is not None:
                self.head_dims[name] = declared.head_dim
            if key == SINKS and config.softmax_type == "off-by-one":
                self.register_buffer(name, torch.zeros_like(value), persistent=False)
                continue
            parameter = nn.Parameter(value)
            if (
                key == SINKS
                and config.softmax_type == "learnable"
                and config.perform_initialization
            ):
                config.init_method(parameter)
            if name in self.head_dims:
                dim = self.head_dims[name]
                tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, dim, 1)
            self.register_parameter(name, parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        attn_mask_type: AttnMaskType | None = None,  # the variant replaces it
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """`[tokens, batch, heads, dim]` to `[tokens, batch, heads * dim]`; packed, no batch."""
        packed = query.dim() == 3
        q, k, v = ((x[:, None] if packed else x).permute(1, 2, 0, 3) for x in (query, key, value))
        step = self.prepared
        if step is None:
            inputs = (attention_mask, attention_bias, packed_seq_params)
            step = self.prepare(q.shape[2], q.shape[0], q.device, *inputs, kv_len=k.shape[2])
        call = checked_call(
            q,
            k,
            v,
            data=step.data,
            params=self._params(step),
            scale=self.scale,
            dropout_p=step.dropout_p,
            dropout_seed=step.dropout_seed,
            head_offset=self.head_offset,
            num_heads=self.num_heads,
            backend=self.backend,
            return_max_logits=self.tracks_logits,
            order="sbhd",
        )
        if step.group is None:
            out = attend(call, step.plan)
        else:
            out = attend_sharded(
                call, step.plan, step.group, self.exchange, node_groups=step.node_groups
            )
        if self.tracks_logits:
            out, max_logits = out
            assert self.current_max_attn_logits is not None
            self.current_max_attn_logits.clamp_(min=max_logits.detach().float())
        out = out.permute(2, 0, 1, 3).flatten(2).contiguous()
        return out.squeeze(1) if packed and step.thd else out

    def _params(self, step: Step) -> dict[str, Tensor]:
        return {key: getattr(self, name) for key, name in self.names.items()} | step.params

    def prepare(
        self,
        tokens: int,
        batch: int,
        device: torch.device,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        *,
        kv_len: int | None = None,
    ) -> Step:
        """The part of a call that cannot be traced: checks, planning and the dropout seed."""
        if tickets.is_one(attention_mask):  # the only argument that nothing else looks at
            packed_seq_params = tickets.redeem(attention_mask)
            attention_mask = None
        group = self._group_for(packed_seq_params)
        kv_len = tokens if kv_len is None else kv_len
        planned = getattr(packed_seq_params, "microbatch", None)
        if self.cross and isinstance(attention_mask, tuple):  # TE's padding of queries and of keys
            _, attention_mask = attention_mask
        if planned and self.cross:  # its plans are the self-attention's
            packed_seq_params, planned = queries_only(packed_seq_params, planned), None
        queries = getattr(packed_seq_params, "queries", None)
        sizes = batch, self.num_heads, tokens, kv_len
        call = Call(*sizes, device, group, self.native_layout, self.cross, queries)
        if group is not None and self.layout != self.native_layout and not (planned or queries):
            raise ValueError(
                f"`layout: {self.layout}` needs batches from flexattn_zoo.megatron.shard_batch; "
                f"Megatron's own splitter makes {self.native_layout} ones."
            )
        microbatch = find_microbatch(call, attention_mask, packed_seq_params, self)
        if not planned:
            microbatch.note_reader(self)
        if self.tracks_logits and self.current_max_attn_logits is None:
            with torch.inference_mode(False):
                lowest = torch.full((self.local_heads,), -torch.inf, device=device)
            self.current_max_attn_logits = lowest
        dropout_p = self.dropout_p if self.training else 0.0
        variant = self._variant_for(microbatch, biased=attention_bias is not None)
        plan = microbatch.plan(variant)
        if self.keys_per_query is not None:
            self.keys_per_query.append(
                min(microbatch.keys_per_query(plan), self.reads_at_most or math.inf)
            )
        if self.is_followed:
            self.latest_queries = packed_seq_params and queries_only(packed_seq_params, microbatch)
        if microbatch.group is not None:
            self._compare(plan, microbatch.group)
        return Step(
            plan=plan,
            variant=variant,
            microbatch=microbatch,
            group=microbatch.group,
            # A microbatch's own group has no levels, so the needed keys travel between its ranks.
            node_groups=self.node_groups if microbatch.group is self.cp_group else None,
            data=None if attention_bias is None else {"values": attention_bias},
            params=self._summed_over_head_shards(),
            dropout_p=dropout_p,
            dropout_seed=self._draw_seed(device) if dropout_p else None,
            thd=getattr(packed_seq_params, "qkv_format", None) == "thd",
        )

    @cached_property
    def is_first(self) -> bool:
        """Whether it is the stage's first layer, or the first whose variant reads these tensors.

        The others' plans follow from the documents and the layout, which the first has compared.
        """
        if (key := id(self.attention_config)) not in _first_layers:
            _first_layers[key] = {}
            weakref.finalize(self.attention_config, _first_layers.pop, key)
        reads_more = self.variant.data_names() - {DOCUMENT_IDS} or may_change(self.variant)
        kinds, number = [None, self.variant] if reads_more else [None], self.layer_number
        return number in [_first_layers[key].setdefault(kind, number) for kind in kinds]

    def _compare(self, plan: Any, group: ProcessGroup) -> None:
        """Every layer does so once in each group; after that, only those that are first."""
        if self.is_first or group.group_name not in self.compared_in:
            plan.layers[0].compare_next(waits=not self.compared_in)
            self.compared_in.add(group.group_name)

    def _group_for(self, packed: Any) -> ProcessGroup | None:
        """Megatron's dynamic context parallelism gives a microbatch a group of its own."""
        group, size = getattr(packed, "cp_group", None), getattr(packed, "local_cp_size", None)
        if size not in (None, 1 if group is None else group.size()):
            raise ValueError(
                f"packed_seq_params.local_cp_size={size} needs a cp_group of that size."
            )
        if group is None and size is None:
            group = self.cp_group
        return group if group is not None and group.size() > 1 else None

    def _variant_for(self, microbatch: Microbatch, biased: bool) -> fz.Variant:
        variant = microbatch.within_documents(self.variant)
        microbatch.require_data(variant)
        allow_future = self.attention_config.allow_future
        causal_spec = "causal" in self.attn_mask_type.name
        must_know = microbatch.causal_mask or (causal_spec and not allow_future)
        if must_know and microbatch.sees_future(variant):
            if causal_spec and not allow_future:
                raise ValueError(
                    f"In layer {self.layer_number}, {self.variant} lets a token see later ones, "
                    "under a causal spec. The variant replaces Megatron's mask type: add "
                    "`& causal()`, or set `allow_future: true` if that is what you want."
                )
            if allow_future:
                raise ValueError(
                    "attention_mask hides every later token, which undoes `allow_future: true`. "
                    "Pass None for it (--no-create-attention-mask-in-dataloader)."
                )
            variant &= fz.causal()
        if microbatch.allowed is not None:
            variant = _joined(variant, fz.dense_mask(), "attention_mask")
        if biased:
            variant = _joined(variant, fz.bias(), "attention_bias")
        return variant

    def _summed_over_head_shards(self) -> dict[str, Tensor]:
        """A parameter that all heads share gets a part of its gradient on each TP rank."""
        share = tensor_parallel.copy_to_tensor_model_parallel_region
        return {
            key: share(getattr(self, name), group=self.tp_group)
            for key, name in self.names.items()
            if name not in self.head_dims and self.tp_group.size() > 1
        }

    def _draw_seed(self, device: torch.device) -> Tensor:
        """This stream is the same on all TP and CP ranks, and recomputation rewinds it."""
        stream = tensor_parallel.get_data_parallel_rng_tracker_name()
        with tensor_parallel.get_cuda_rng_tracker().fork(stream):
            return torch.randint(2**62, (), device=device) + self.layer_number

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        """Per-head parameters are split over TP ranks, so they load under any TP size."""
        if metadata is not None and self.cross is None:
            record.note(metadata, prefix, self.attention_config)
        groups = {"tp_group": self.tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        if groups["dp_cp_group"] is None:
            groups = {}  # Megatron then takes its global ones
        state = self.state_dict(keep_vars=True)
        if self.replaces_te and self.config.softmax_type == "learnable":
            state[_TE_STATE] = torch.empty(0, dtype=torch.uint8)  # TE would ask for it on loading
        irregular = self._not_in_every_layer() if sharded_offsets else set()
        sharded: dict[str, Any] = {}
        for name, tensor in state.items():
            # Megatron stacks a tensor over all layers, which leaves holes if some lack it.
            offsets = () if name in irregular else sharded_offsets
            sharded |= make_sharded_tensors_for_checkpoint(
                {name: tensor}, prefix, self.head_dims, offsets, **groups
            )
            if name in irregular:
                sharded[prefix + name].key += f".layer{self.layer_number - 1}"
        return sharded

    def _not_in_every_layer(self) -> set[str]:
        layers = range(1, len(self.attention_config.variants) + 1)
        declared = [
            settings.layer_variant(self.config, self.attention_config, n).params() for n in layers
        ]
        own = self.variant.params()
        return {
            name
            for key, name in self.names.items()
            if any(other.get(key) != own[key] for other in declared)
        }

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        state_dict.pop(prefix + _TE_STATE, None)  # TE's FP8 statistics
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{self.variant}, backend={self.backend}"


def _joined(variant: fz.Variant, extra: fz.Variant, argument: str) -> fz.Variant:
    if clash := variant.data_names() & extra.data_names():
        raise ValueError(
            f"Megatron's {argument} travels as the data {min(clash)!r}, which {variant} reads "
            f"too. Pass None for {argument}, or rename that parameter."
        )
    return variant & extra
