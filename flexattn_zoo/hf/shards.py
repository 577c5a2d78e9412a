"""Tensor parallelism: which of the model's heads a rank runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Shard:
    """The mesh's first dimension splits the heads; along a second one, ranks repeat them."""

    mesh: Any
    rank: int
    size: int
    is_repeated: bool

    @staticmethod
    def of(host: nn.Module) -> Shard | None:
        """From the projection that makes the queries, if its outputs are split."""
        for name, weight in host.named_parameters():
            if not (name.startswith(("q", "wq")) and hasattr(weight, "device_mesh")):
                continue
            mesh, placements = weight.device_mesh, weight.placements  # type: ignore[attr-defined]
            if "tp" in (names := mesh.mesh_dim_names or ()):  # beside FSDP's dimensions
                mesh, placements = mesh["tp"], [placements[names.index("tp")]]
            if placements[0].is_shard(0) and all(p.is_replicate() for p in placements[1:]):
                return Shard(mesh, mesh.get_local_rank(0), mesh.size(0), mesh.ndim > 1)
        return None

    def agree(self, parameter: Tensor) -> None:
        """A random initial value may differ from rank to rank."""
        from torch.distributed.tensor import Replicate, distribute_tensor

        if not (parameter.is_meta or hasattr(parameter, "device_mesh")):
            whole = distribute_tensor(parameter.detach(), self.mesh, [Replicate()] * self.mesh.ndim)
            parameter.data = whole.to_local()

    def summing_gradient(self, x: Any) -> Any:
        """Every rank holds all of `x`, and finds the part of its gradient from its own heads."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if not (isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()):
            return x
        whole = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        return whole.to_local(grad_placements=[Partial()] * self.mesh.ndim)
