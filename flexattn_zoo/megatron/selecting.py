"""The core attention of a model in which layers learn which keys to read."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from flexattn_zoo.parallel import agreement, checksums
from flexattn_zoo.parallel.collectives import Ranks
from flexattn_zoo.sparse.modules import Call, Projection
from flexattn_zoo.sparse.where import Where

from . import losses, settings
from .attention import FlexCoreAttention, Step
from .hidden import Hidden, share_weight


class SelectingAttention(FlexCoreAttention):
    """Runs the layer's selector, if the config's pattern gives it one."""

    hidden: Hidden | None = None  # the attention module sets it for each call
    recomputes = False
    takes_latent = False
    loss_copies = 1  # how many ranks' gradients of one loss are summed

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.selection = self.attention_config.selection_for(self.layer_number - 1)
        self.selects = self.selection is not None

    def join(self, attention: Any) -> None:
        """Called by the finished attention module around this core."""
        settings.refuse_with_selection(self.config, self.exchange, self.node_groups)
        losses.follow_schedules()
        # Megatron's recomputation of the core knows nothing of the hidden states.
        self.recomputes = attention.checkpoint_core_attention
        attention.checkpoint_core_attention = False
        if self.selection:
            self._add_selector(attention.config)  # the core's own copy may have more key heads
        if self.takes_latent and hasattr(attention, "linear_kv_up_proj"):
            share_weight(attention.linear_kv_up_proj)

    def _add_selector(self, config: Any) -> None:
        if self.dropout_p:
            raise ValueError(
                f"`select` has no attention dropout, and Megatron's is {self.dropout_p}. Set "
                "attention_dropout to 0."
            )
        heads = range(self.head_offset, self.head_offset + self.local_heads)
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        self.selector = settings.selector_for(config, self.selection, heads, device)
        self.selector.to(config.params_dtype)
        self.takes_latent, self.loss_copies = self.selector._takes_latent, self.tp_group.size()
        self.reads_at_most = self.selector.keys_per_query
        for name, part in self.selector.named_modules(prefix="selector"):
            if isinstance(part, Projection) and part.is_split:
                self.head_dims[f"{name}.weight"] = 0
                tensor_parallel.set_tensor_model_parallel_attributes(part.weight, True, 0, 1)
        for parameter in self._replicated():  # Megatron then sums its gradient, once a step
            parameter.sequence_parallel = config.sequence_parallel

    def _replicated(self) -> list[Any]:
        named = self.selector.named_parameters("selector")
        return [parameter for name, parameter in named if name not in self.head_dims]

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        attention_mask: Tensor | None = None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        **_: Any,  # what MLA gives a DSA layer on some paths; `hidden` has it on all
    ) -> Tensor:
        given = attention_mask, attention_bias, packed_seq_params
        if not self.selects:
            assert value is not None
            return super().forward(query, key, value, attention_mask, attn_mask_type, *given[1:])
        hidden, self.hidden = self.hidden, None
        if hidden is None:
            raise ValueError(
                "A selector reads the layer's hidden states, and this call brought none. Call the "
                "layer's self_attention, which must make q, k and v in get_query_key_value_tensors."
            )
        latent = self.takes_latent and hidden.latent()
        tensors = query, key, value, attention_bias, hidden.x, *(latent or (None, None))
        attend = functools.partial(self._attend, hidden, attention_mask, packed_seq_params)
        if self.recomputes and self.training:
            # In a frozen model no input has a gradient, and the selector would get none either.
            anchor = torch.empty(0, requires_grad=any(p.requires_grad for p in self.parameters()))
            return tensor_parallel.checkpoint(lambda *x: attend(*x[:-1]), False, *tensors, anchor)
        return attend(*tensors)

    def _attend(self, hidden: Hidden, mask: Any, packed: Any, *tensors: Any) -> Tensor:
        query, key, value, bias, x, latent, up = tensors
        if value is None:  # MLA has absorbed its keys' expansion, and will expand the output
            value = key[..., : self.config.kv_lora_rank]
        is_flat = query.dim() == 3
        q, k, v = ((y[:, None] if is_flat else y).permute(1, 2, 0, 3) for y in (query, key, value))
        step = self.prepare(q.shape[2], len(q), q.device, mask, bias, packed, kv_len=k.shape[2])
        rope = hidden.angles(q.shape[2], packed, step.microbatch)
        call = self._call(step, hidden, rope[0], q)
        if latent is not None:  # a list is fast where many query heads share a key head
            size = self.config.qk_head_dim
            up = up.unflatten(0, (self.local_heads, -1))
            v = call.cached(self._whole(latent)[:, None])
            q = torch.cat([_per_head(q[..., :size], up[:, :size]), q[..., size:]], 3)
            k = torch.cat([v, k[:, :1, :, size:]], 3)
            v = k[..., : v.shape[3]]  # so that a GPU reads the latent once
        out, loss = self._select(x, q, k, v, call, hidden, rope, packed)
        if latent is not None:
            out = _per_head(out, up[:, size:].mT)
        out = out.permute(2, 0, 1, 3).flatten(2).contiguous()
        if loss is not None and call.is_training:
            out = self._with_loss(out, loss, step, call)
        return out.squeeze(1) if is_flat and step.thd else out

    def _call(self, step: Step, hidden: Hidden, angles: Tensor | None, q: Tensor) -> Call:
        where = {"plan": step.plan, "group": step.group, "check_ranks": False}
        options = {
            "data": step.data,
            "params": self._params(step),
            "scale": self.scale or q.shape[3] ** -0.5,
            "head_offset": self.head_offset,
            "num_heads": self.num_heads,
            "head_group": self.tp_group if self.tp_group.size() > 1 else None,
            "backend": self.backend,
        }
        is_interleaved = self.config.rotary_interleaved
        if angles is not None:  # Megatron has each twice
            angles = angles[..., ::2] if is_interleaved else angles.chunk(2, 3)[0]
            angles = angles.permute(1, 2, 0, 3).expand(len(q), -1, -1, -1)
        is_training = self.training and torch.is_grad_enabled()
        return Call(
            step.variant, where | {"backend": self.backend}, where | options, hidden.cache(),
            angles, is_interleaved, is_training,
        )  # fmt: skip

    def _whole(self, x: Tensor) -> Tensor:
        """As `[batch, tokens, dim]`, for this rank's heads: their gradients add up over ranks."""
        x = x if x.dim() == 3 else x[:, None]
        if self.config.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(x, group=self.tp_group)
        else:
            x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self.tp_group)
        return x.transpose(0, 1)

    def _select(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, call: Call, *_: Any
    ) -> tuple[Tensor, Tensor | None]:
        if self.tp_group.size() > 1 and not self.config.sequence_parallel:
            for parameter in self._replicated():  # only now, since wrappers replace parameters
                if parameter.requires_grad and not hasattr(parameter, "summed_by"):
                    parameter.summed_by = parameter.register_hook(self._summed)
        result = self.selector(self._whole(x), q, k, v, call)
        out, loss = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        shape = (*q.shape[:3], v.shape[3])
        if getattr(out, "shape", None) != shape or getattr(loss, "ndim", loss) not in (0, None):
            raise ValueError(
                f"{type(self.selector).__name__} must return attention's output, {list(shape)}, "
                "or a pair of that and a scalar loss."
            )
        return out, loss

    def _summed(self, grad: Tensor) -> Tensor:
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad, group=self.tp_group)
        return grad

    def _with_loss(self, out: Tensor, loss: Tensor, step: Step, call: Call) -> Tensor:
        """`loss` is this context-parallel rank's share of a mean over the tokens."""
        tokens, rows = 1, step.microbatch.rows
        if self.config.calculate_per_token_loss:
            tokens = Where(**call.where).sequence(None, 0).real_queries(rows)
        log = functools.partial(self._log, step.group)
        return losses.WithLoss.apply(out, loss, tokens / self.loss_copies, log)

    def _log(self, group: Any, share: Tensor) -> None:
        losses.log(share if group is None else share * group.size())

    def _compare(self, plan: Any, group: Any) -> None:
        """Once for all the primitives, which would each wait for a GPU in every microbatch."""
        if not self.selects:
            return super()._compare(plan, group)
        if self.is_first or group.group_name not in self.compared_in:
            sharded = plan.layers[0]
            claims = {
                agreement.VARIANT: str(self.selection),
                agreement.MASK: f"checksum {checksums.of_mask(sharded.planned.mask)}",
                agreement.LAYOUT: [f"checksum {x.digest[1].hex()[:8]}" for x in sharded.layouts],
            }
            agreement.agree(Ranks.of(group), plan.text, claims, waits=not self.compared_in)
            self.compared_in.add(group.group_name)

    def _not_in_every_layer(self) -> set[str]:
        found = super()._not_in_every_layer()
        if any(other != self.selection for other in self.attention_config.select):
            found |= {name for name in self.state_dict() if name.startswith("selector.")}
        return found


def _per_head(x: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("bhtd,hde->bhte", x, weight)
