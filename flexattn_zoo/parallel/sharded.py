"""A planned variant on a layout, and how one call on it becomes an exchange."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.job import Job
from flexattn_zoo.backends.operators import Call
from flexattn_zoo.parallel import agreement
from flexattn_zoo.parallel.collectives import Ranks, gather_tokens
from flexattn_zoo.parallel.heads import Heads
from flexattn_zoo.parallel.keys import AllGather, AtOnce, Exchange, Staged
from flexattn_zoo.parallel.layouts import Layout
from flexattn_zoo.parallel.routes import Routes
from flexattn_zoo.planning.binding import Binding
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.plan import Planned
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, Variant
from flexattn_zoo.variants.annotations import PAIR, TOKEN
from flexattn_zoo.variants.registry import suggestion

EXCHANGES = ("needed", "all_gather", "heads")


def token_dims(variant: Variant) -> dict[str, int | None]:
    """The dimension along which each piece of data is sharded; None if every rank has it all."""
    dims: dict[str, int | None] = {DOCUMENT_IDS: 1}
    for term in variant.terms():
        for name in term.unbound:
            layout = term.definition.parameters[name].layout or TOKEN
            has_tokens = bool({"token", "query"} & set(layout.axes))
            dims[name] = -2 if layout is PAIR else 1 if has_tokens else None
    return dims


def routes_of(mask: Mask, layout: Layout) -> Routes:
    return mask.memo(("routes", layout.digest), lambda: Routes(mask, layout))


@dataclass(frozen=True, eq=False)
class Sharded:
    """What a parallel plan's ticket stands for."""

    planned: Planned
    routes: Routes
    dims: dict[str, int | None]

    @property
    def sources(self) -> list[Tensor]:
        return self.planned.sources

    def runner(self, call: Call) -> tuple[Exchange, list[Tensor]]:
        """Under torch.compile, where the group and the options arrive as words."""
        exchange, check, drawn, *name = call.extras
        ranks = Ranks.of(_torch.process_group(name[0]) if name else None)
        return self.exchange(call, ranks, exchange, check == "checked", drawn == "drawn")

    def exchange(
        self, call: Call, ranks: Ranks, exchange: str, check: bool, seed_is_drawn: bool
    ) -> tuple[Exchange, list[Tensor]]:
        check = check and ranks.size > 1
        try:
            self._validate(call, ranks, exchange)
            claims = self._claims(call, exchange, seed_is_drawn) if check else {}
            if check and (self._sharded_data(call) or (seed_is_drawn and call.seed is not None)):
                first = agreement.agree(ranks, claims, int(call.seed or 0) if seed_is_drawn else 0)
                call = call._replace(seed=first) if seed_is_drawn else call
            binding = self._bind(call, ranks)
            job, values = Job.of(binding, call.q.shape[3], call.options, call.seed, call.stand_ins)
            runner = self._runner(job, call, ranks, exchange)
        except agreement.Disagreement:
            raise
        except Exception:  # a user's function may raise anything
            if check:
                agreement.report_failure(ranks)
            raise
        if check:
            formulas = [agreement.structure(e) for e in (binding.mask.expr, binding.score)]
            claims[agreement.VARIANT] = self.planned.text, formulas
            claims[agreement.MASK] = f"checksum {agreement.contents(binding.mask)}"
            agreement.agree(ranks, claims)
        return runner, values

    def _sharded_data(self, call: Call) -> dict[str, int]:
        found = {}
        for name, value in call.data.items():
            dim = self.dims.get(name)
            if dim is not None and isinstance(value, Tensor) and value.ndim:
                found[name] = dim
                if dim < 0 and value.ndim >= 2 and value.shape[dim] == 1 != call.q.shape[2]:
                    del found[name]  # broadcast over the queries
        return found

    def _validate(self, call: Call, ranks: Ranks, exchange: str) -> None:
        layout = self.routes.layout
        if exchange not in EXCHANGES:
            hint = suggestion(str(exchange), EXCHANGES)
            raise ValueError(f"unknown exchange {exchange!r}{hint} Choose {', '.join(EXCHANGES)}")
        if ranks.size != layout.world_size:
            raise ValueError(
                f"the plan is for {layout.world_size} ranks, but the group has {ranks.size}"
                + ("; call torch.distributed.init_process_group" if ranks.group is None else "")
            )
        shards = {"q": (call.q, 2), "k": (call.k, 2)}
        shards |= {
            f"data[{n!r}]": (call.data[n], dim) for n, dim in self._sharded_data(call).items()
        }
        for name, (x, dim) in shards.items():
            if x.ndim < 2 or x.shape[dim] != layout.slots:
                raise ValueError(
                    f"{name} must be this rank's shard, with {layout.slots} tokens in dimension "
                    f"{dim}, got shape {list(x.shape)}; use plan.shard(x, rank, {dim})"
                )

    def plan_claims(self) -> dict[str, Any]:
        """What every rank's plan must say alike."""
        return {
            agreement.VARIANT: self.planned.text,
            agreement.LENGTH: self.planned.context.kv_len,
            agreement.MASK: f"checksum {agreement.contents(self.planned.mask)}",
            agreement.LAYOUT: f"checksum {self.routes.layout.digest[1].hex()[:8]}",
        }

    def _claims(self, call: Call, exchange: str, seed_is_drawn: bool) -> dict[str, Any]:
        given = sorted({**call.data, **call.params}.items())
        seed = None if seed_is_drawn or call.seed is None else int(call.seed)
        return self.plan_claims() | {
            agreement.TENSORS: [_describe(x) for x in call[:3]] + [call.options.needs_grad],
            agreement.OPTIONS: (exchange, seed, call.options),
            agreement.INPUTS: [
                (n, _describe(x), getattr(x, "requires_grad", None)) for n, x in given
            ],
        }

    def _bind(self, call: Call, ranks: Ranks) -> Binding:
        data, tokens = dict(call.data), self.planned.context.kv_len
        for name, dim in self._sharded_data(call).items():
            data[name] = gather_tokens(data[name].to(call.q.device), dim, ranks, self.routes.layout)
        return self.planned.bind(replace(call.context(), q_len=tokens, kv_len=tokens, data=data))

    def _runner(self, job: Job, call: Call, ranks: Ranks, exchange: str) -> Exchange:
        layout, backend, mask = self.routes.layout, call.options.backend, job.problem.mask
        if exchange == "heads":
            return Heads.of(job, ranks, layout, backend, call[:3])
        job = replace(job, problem=replace(job.problem, wants_lse=True), is_scattered=True)
        job = job.on(backend, *call[:3])
        if exchange == "all_gather":
            return AllGather(job, ranks, layout)
        routes = self.routes if mask is self.routes.mask else routes_of(mask, layout)
        splits = job.blocks is None and job.kernel(call.q) is not None
        return (Staged if splits else AtOnce)(job, ranks, layout, routes)


def _describe(x: Any) -> Any:
    return (list(x.shape), x.dtype) if isinstance(x, Tensor) else x
