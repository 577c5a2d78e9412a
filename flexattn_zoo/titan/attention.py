"""The inner attentions that torchtitan builds in each layer, and their load balancer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtitan.distributed.context_parallel import (
    ContextParallelLoadBalancer,
    HeadTailCPLoadBalancer,
)
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.attention import InnerAttention, MLAAttention
from torchtitan.models.common.attention.cp_attention import (
    AllGatherKVFlexInnerAttention,
    CPInnerAttention,
)
from torchtitan.tools import utils

from flexattn_zoo.functional import attend
from flexattn_zoo.parallel.functional import attend as attend_sharded
from flexattn_zoo.runtime.arguments import checked_call

from .loading import microbatch_of
from .microbatch import Microbatch, Planner


class VariantAttention(InnerAttention):
    """Takes the place of `FlexInnerAttention`; `with_flex_attention` puts it there."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        planner: Planner
        index: int  # among the planner's variants
        text: str  # for torchtitan's record of the run
        num_heads: int
        backend: str
        exchange: str

        @property
        def is_full_attention(self) -> bool:
            """Or else torchtitan would skip the load balancer, and its check of the heads."""
            return True

        def build_attention_metadata(self, positions: Tensor, **_: Any) -> Microbatch:
            return microbatch_of(positions, self.planner)

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.index, self.text, self.num_heads = config.index, config.text, config.num_heads
        self.backend, self.exchange = config.backend, config.exchange
        self.planner, group = config.planner, spmd_mesh_group("tp")
        self.head_offset = group.rank() * self.num_heads // group.size() if group else 0
        declared = self.planner.variants[self.index].params()
        self.keys = tuple(declared)
        for key in self.keys:  # whole; torchtitan shards them by the config's `sharding_config`
            shape = declared[key].shape_for(self.num_heads)
            self.register_parameter(key, nn.Parameter(torch.empty(shape)))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for key, declared in self.planner.variants[self.index].params().items():
            own, value = getattr(self, key), declared.create(self.num_heads)
            if isinstance(own, DTensor):  # from the first rank, since each has its own seed
                value = distribute_tensor(value, own.device_mesh, own.placements)
            own.copy_(value)

    def forward(
        self,
        q_THK: Tensor,
        k_THK: Tensor,
        v_THV: Tensor,
        *,
        attention_metadata: Microbatch,
        scale: float | None = None,
        enable_gqa: bool = False,  # the shapes tell
        out_transform: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`[tokens, heads, dim]`. torchtitan's sharding configs go by these arguments' names."""
        if not isinstance(attention_metadata, Microbatch):
            raise TypeError(
                "The variant needs its microbatch's plan: give the batch `positions`, and call the "
                "model with what its `preprocess_inputs` returns."
            )
        plan, group = attention_metadata.plans[self.index], attention_metadata.group
        with spmd.no_typecheck():
            call = checked_call(
                *[x.to(v_THV.dtype).transpose(0, 1)[None] for x in (q_THK, k_THK, v_THV)],
                params={key: getattr(self, key) for key in self.keys},
                scale=scale,
                head_offset=self.head_offset,
                num_heads=self.num_heads,
                backend=self.backend,
                return_lse=out_transform is not None,
                order="bshd",
            )
            if group is None:
                found = attend(call, plan)
            else:
                found = attend_sharded(call, plan, group, self.exchange)
            out, *lse = [x[0].transpose(0, 1) for x in (found if out_transform else [found])]
            out = out.to(q_THK.dtype)
        if spmd.is_type_checking():
            for x in (out, *lse):
                split = spmd.get_partition_spec(q_THK)
                split = split and spmd.PartitionSpec(*split[: x.ndim])
                spmd.assert_type(x, spmd.get_local_type(q_THK), split)
        return out_transform(out, *lse) if out_transform else out

    def extra_repr(self) -> str:
        return f"{self.text}, backend={self.backend}"


# torchtitan lets only this class's subclasses have a load balancer. They take any permutation, as
# ours do; inheriting from it would bring options that have no effect here.
@AllGatherKVFlexInnerAttention.register
class _ContextParallel(CPInnerAttention):
    @staticmethod
    def prepare_cp_metadata(
        attention_metadata: Microbatch, *, permutation: Tensor | None
    ) -> Microbatch:
        attention_metadata.follow(spmd_mesh_group("cp"), permutation)
        return attention_metadata


class CPVariantAttention(_ContextParallel, VariantAttention):
    """torchtitan tells by the class whether an attention is context-parallel."""

    @dataclass(kw_only=True, slots=True)
    class Config(CPInnerAttention.Config, VariantAttention.Config):
        pass


class CPLatentAttention(_ContextParallel, MLAAttention):
    """MLA that projects this rank's latents, and leaves the exchange to the attention inside."""

    @dataclass(kw_only=True, slots=True)
    class Config(CPInnerAttention.Config, MLAAttention.Config):
        pass


@dataclass(kw_only=True, slots=True)
class PlannedLayout(HeadTailCPLoadBalancer.Config):
    """Deals the tokens as the plan did. torchtitan accepts only configs of its own balancers."""

    def build(self, *, seq_len: int, attention_metadata: Microbatch) -> "_Balancer":
        return _Balancer(attention_metadata)


class _Balancer(ContextParallelLoadBalancer):
    def __init__(self, microbatch: Microbatch) -> None:
        self.microbatch = microbatch

    def generate_permutation(self) -> Tensor:
        index: Any = utils.device_module.current_device()
        device = torch.device(utils.device_type, index)
        return self.microbatch.permute(device)
