"""The cost model: from one device's time and a plan, the time and the traffic on many ranks.

Times are seconds. A transfer's bytes are a matrix, `[receiver, sender]`.

- One GPU's time for a layer is shared out by the plan's tiles. A layout that cuts the mask into
  more tiles pays for them.
- A transfer moves the plan's bytes. It starts when a rank's peers have reached it, and lasts as
  long as their busiest link, inside a node or between nodes.
- `needed` transfers each stage during the one before, the first during the local tiles. The other
  exchanges wait for theirs. An all-gather brings each shard into a node once.
- Linear layers take 6 operations for each weight and token. A step is one microbatch, and then an
  all-reduce of float32 gradients that nothing hides.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flexattn_zoo.parallel.heads import shares
from flexattn_zoo.parallel.routes import Routes
from flexattn_zoo.parallel.sharded import node_routes_of

FLOAT32 = 4  # bytes of a gradient that is summed over ranks


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    itemsize: int
    training: bool

    @property
    def per_key(self) -> int:
        """The bytes of one token's K and V."""
        return self.batch * self.kv_heads * (self.head_dim + self.v_head_dim) * self.itemsize

    def flops(self, pairs: int) -> tuple[int, int]:
        """Attention's, forward and backward."""
        backward = 3 * self.head_dim + 2 * self.v_head_dim if self.training else 0
        return 2 * pairs * (self.head_dim + self.v_head_dim), 2 * pairs * backward


class Model(NamedTuple):
    """A dense GPT with a gated MLP."""

    layers: int
    hidden: int
    ffn: int
    vocab: int

    def weights(self, sizes: Sizes) -> int:
        """Those of the linear layers, the output's included."""
        attention = (sizes.heads + sizes.kv_heads) * (sizes.head_dim + sizes.v_head_dim)
        return self.hidden * (self.layers * (attention + 3 * self.ffn) + self.vocab)

    def flops(self, sizes: Sizes, tokens: int) -> int:
        return (6 if sizes.training else 2) * self.weights(sizes) * sizes.batch * tokens


class Links(NamedTuple):
    """The bytes a second that each rank can send, and receive meanwhile."""

    inside: float
    between: float
    node_size: int  # neighbouring ranks share a node

    def split(self, moved: np.ndarray) -> np.ndarray:
        """`[2, receiver, sender]`: what stays inside a node, and what does not."""
        node = np.arange(len(moved)) // self.node_size
        is_inside = node[:, None] == node
        return np.array([moved * is_inside, moved * ~is_inside])

    def seconds(self, moved: np.ndarray) -> np.ndarray:
        """How long each rank's busiest link takes."""
        parts = self.split(moved)
        inside, between = np.maximum(parts.sum(1), parts.sum(2))
        return np.maximum(inside / self.inside, between / self.between)

    def gathered(self, ranks: int, shard: float) -> np.ndarray:
        """An all-gather. Each shard enters a node once, by its ranks in turn, and is passed on."""
        node = np.arange(ranks) // self.node_size
        peers, is_inside = np.bincount(node)[node, None], node[:, None] == node
        return shard * np.where(is_inside, ranks, 1) / peers * (1 - np.eye(ranks))


class Cost(NamedTuple):
    forward: float
    backward: float
    received: np.ndarray  # [inside or between nodes, rank]: bytes, over both passes


class _Timeline:
    """Each rank's clock. Transfers run beside the compute, one at a time."""

    def __init__(self, ranks: int, links: Links) -> None:
        self.links, self.now, self.free = links, np.zeros(ranks), np.zeros(ranks)
        self.received = np.zeros((2, ranks))

    def start(self, moved: np.ndarray) -> np.ndarray:
        """When it will be over for each rank, which waits for the slowest of its peers."""
        peers = moved + moved.T + np.eye(len(moved)) > 0
        ready, seconds = np.maximum(self.free, self.now), self.links.seconds(moved)
        self.free = (peers * ready).max(1) + (peers * seconds).max(1)
        self.received += self.links.split(moved).sum(2)
        return self.free

    def wait(self, until: np.ndarray) -> None:
        self.now = np.maximum(self.now, until)

    def compute(self, seconds: np.ndarray) -> None:
        self.now = self.now + seconds


def attention(
    routes: Routes, exchange: str, sizes: Sizes, alone: Sequence[float], links: Links
) -> Cost:
    """One layer, whose forward and backward pass take `alone` on one device."""
    if exchange == "two-level":
        return _two_levels(routes, sizes, alone, links)
    ranks, tiles = routes.layout.world_size, routes.mask.tiles
    # Every tile costs the same, so a layout that cuts the mask into more tiles pays for them.
    parts = _tiles(routes) / max(tiles.count, 1)
    passes = [_Timeline(ranks, links) for _ in range(2)]
    for is_backward in range(1 + sizes.training):
        work = parts * alone[is_backward]
        if exchange == "heads":
            _heads(passes[is_backward], routes, sizes, alone[is_backward], bool(is_backward))
        else:
            run = {"needed": _needed, "all_gather": _all_gather}[exchange]
            run(passes[is_backward], routes, sizes, work, bool(is_backward))
    forward, backward = (float(one.now.max()) for one in passes)
    return Cost(forward, backward, passes[0].received + passes[1].received)


def _two_levels(routes: Routes, sizes: Sizes, alone: Sequence[float], links: Links) -> Cost:
    """`heads` inside a node, around `needed` between the nodes' ranks with the most heads."""
    size, every = links.node_size, shares(sizes.heads, sizes.kv_heads, links.node_size)
    own = sizes._replace(
        heads=max(len(x.queries) for x in every), kv_heads=max(len(x.repeats) for x in every)
    )
    nodes = node_routes_of(routes.mask, routes.layout, routes.kv_layout, size)
    times = [seconds * own.heads / sizes.heads for seconds in alone]
    between = attention(nodes, "needed", own, times, links._replace(node_size=1))
    passes = [_Timeline(size, links) for _ in range(2)]
    for n in range(1 + sizes.training):
        _heads(passes[n], routes, sizes, 0, bool(n))
    forward, backward = (float(x.now.max()) + t for x, t in zip(passes, between[:2], strict=True))
    inside = np.tile(passes[0].received + passes[1].received, nodes.layout.world_size)
    return Cost(forward, backward, inside + between.received.repeat(size, 1))


def rest_of_step(routes: Routes, model: Model, sizes: Sizes, rate: float, links: Links) -> float:
    """The linear layers at `rate` FLOP/s, and then an all-reduce of the gradients."""
    ranks = routes.layout.world_size
    gradients = FLOAT32 * (model.weights(sizes) + model.vocab * model.hidden) * sizes.training
    reduction = 2 * links.seconds(links.gathered(ranks, gradients / ranks)).max()
    return model.flops(sizes, routes.layout.slots) / rate + reduction


def _tiles(routes: Routes) -> np.ndarray:
    """`[reader, owner]`: the tiles of one rank's queries against another's keys."""
    ranks, width = routes.layout.world_size, len(routes.keys.tokens) + 1
    first = routes.row // routes.queries.per_rank * width
    begun, ended = (
        np.bincount(first + at, None, ranks * width) for at in (routes.start, routes.stop)
    )
    reads = (begun - ended).reshape(ranks, width).cumsum(1)[:, :-1] * (routes.keys.tokens > 0)
    return reads.reshape(ranks, ranks, -1).sum(2)


def _needed(
    clock: _Timeline, routes: Routes, sizes: Sizes, work: np.ndarray, is_backward: bool
) -> None:
    """The order of `parallel.keys.Staged`."""
    ranks = np.arange(len(work))
    due = [np.isin((ranks[:, None] - ranks) % len(ranks), stage) for stage in routes.stages]
    moved = [routes.traffic * sizes.per_key * pairs for pairs in due]
    is_halved = is_backward and routes.traffic.sum(1).max() * 8 > routes.longest_shard
    arrivals, home = [clock.start(first) for first in moved[:1]], clock.now
    clock.compute(work.diagonal() / (1 + is_halved))
    for n, pairs in enumerate(due):
        clock.wait(arrivals.pop())
        arrivals += map(clock.start, moved[n + 1 : n + 2])
        clock.compute((work * pairs).sum(1))
        if is_backward:
            clock.wait(home)
            home = clock.start(moved[n].T)
    clock.compute(work.diagonal() / 2 * is_halved)
    clock.wait(home)


def _all_gather(
    clock: _Timeline, routes: Routes, sizes: Sizes, work: np.ndarray, is_backward: bool
) -> None:
    moved = clock.links.gathered(len(work), routes.kv_layout.slots * sizes.per_key)
    clock.wait(clock.start(moved))
    clock.compute(work.sum(1))
    if is_backward:
        clock.wait(clock.start(moved.T * max(FLOAT32 / sizes.itemsize, 1)))


def _heads(clock: _Timeline, routes: Routes, sizes: Sizes, alone: float, is_backward: bool) -> None:
    own, inputs, out = traded(sizes, len(clock.now), routes.layout.slots)
    lse = out / sizes.v_head_dim * max(FLOAT32 / sizes.itemsize, 1)
    clock.wait(clock.start(inputs + 2 * (out + lse) * is_backward))  # each with its gradient
    clock.compute(alone * own / sizes.heads)
    clock.wait(clock.start((inputs if is_backward else out + lse).T))


def traded(sizes: Sizes, ranks: int, tokens: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Under `heads`: each rank's heads, and what brings it their Q, K and V, or their output."""
    cuts, group = sizes.heads * np.arange(ranks + 1) // ranks, sizes.heads // sizes.kv_heads
    own, own_kv = np.diff(cuts), (cuts[1:] - 1) // group + 1 - cuts[:-1] // group
    inputs = own * sizes.head_dim + own_kv * (sizes.head_dim + sizes.v_head_dim)
    each = sizes.batch * tokens * sizes.itemsize * (1 - np.eye(ranks))
    return own, inputs[:, None] * each, (own * sizes.v_head_dim)[:, None] * each
