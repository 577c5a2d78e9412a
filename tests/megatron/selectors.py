"""The built-in selectors from their definitions, on the weights of a model that has them."""

import torch
import torch.nn.functional as F

from tests.oracle import dense_attention
from tests.sparse import dense

WEIGHT = 0.5
LOSS = {"loss_weight": WEIGHT}
SELECT = {
    "dsa": {"method": "dsa", "count": 6, "heads": 3, "dim": 8, **LOSS},
    "dense dsa": {"method": "dsa", "count": 6, "heads": 3, "dim": 24, "loss": "dense", **LOSS},
    "minimax": {"method": "minimax", "count": 2, "block": 4, "dim": 8, **LOSS},
    "qsa": {"method": "qsa", "count": 2, "block": 4, "heads": 3, "dim": 8, **LOSS},
    "nsa": {"method": "nsa", "count": 4, "block": 4, "window": 5, "stride": 2},
    "hca": {"method": "hca", "block": 4, "window": 5},
    "csa": {"method": "csa", "count": 3, "window": 5, "heads": 3, "dim": 8, **LOSS},
    "own": {"method": "BestBlocks", "count": 3, "block": 4, "dim": 8},
}


def config(*names, **keys):
    select = [SELECT.get(name) for name in names]
    return {"variant": "causal()", "select": select, "imports": ["variants/my_selector.py"], **keys}


class Definition:
    """Takes the place of a core's forward, on one rank and one document."""

    def __init__(self, attention, name, losses):
        core = attention.core_attention
        self.name, self.losses, self.weights = name, losses, dict(core.selector.named_parameters())
        self.width = 8 if attention.config.multi_latent_attention else 16  # of the model's RoPE
        attention.register_forward_pre_hook(lambda _, given: setattr(self, "x", given[0]))
        core.forward = self

    def __call__(self, query, key, value, *_, **__):
        x, q, k, v = self.x.transpose(0, 1), *(y.permute(1, 2, 0, 3) for y in (query, key, value))
        out, loss = getattr(self, self.name.split()[-1])(x, q, k, v)
        self.losses.append(loss * SELECT[self.name].get("loss_weight", 1))
        return out.permute(2, 0, 1, 3).flatten(2)

    def heads(self, name, x, dim):
        return F.linear(x, self.weights[f"{name}.weight"]).unflatten(2, (-1, dim)).transpose(1, 2)

    def norm(self, name, x):
        return (
            x * (x.square().mean(3, keepdim=True) + 1e-6).rsqrt() * self.weights[name + ".weight"]
        )

    def rope(self, x, step=1):
        half = min(x.shape[3], self.width) // 2
        angles = step * torch.arange(x.shape[2])[:, None] * 1e4 ** -(torch.arange(half) / half)
        z = torch.complex(x[..., :half], x[..., half : 2 * half]) * (1j * angles).exp()
        return torch.cat([z.real, z.imag, x[..., 2 * half :]], 3)

    def lightning(self, x, dim):
        return self.rope(self.heads("query", x, dim)), self.heads("weights", x, 3)[:, 0] / 3**0.5

    def dsa(self, x, q, k, v):
        x, dim = x.detach(), SELECT[self.name]["dim"]
        norm = self.weights["key_norm.weight"], self.weights["key_norm.bias"]
        index_q, weight = self.lightning(x, dim)
        index_k = self.rope(F.layer_norm(self.heads("key", x, dim), [dim], *norm))
        loss = SELECT[self.name].get("loss", "sparse")
        return dense.dsa(q, k, v, index_q, index_k, weight, 6, loss)

    def minimax(self, x, q, k, v):
        index = (self.norm(f"{n}_norm", self.heads(n, x.detach(), 8)) for n in ("query", "key"))
        return dense.minimax(q, k, v, *map(self.rope, index), 2, 4)

    def qsa(self, x, q, k, v):
        index_q = self.rope(self.norm("query_norm", self.heads("query", x.detach(), 8)))
        keys = self.rope(self.norm("key_norm", dense.means(self.heads("key", x.detach(), 8), 4)), 4)
        keys, gate = keys.repeat_interleave(4, 2)[:, :, : x.shape[1]], torch.tensor(torch.inf)
        return dense.qsa(q, k, v, index_q, keys, gate, 2, 4)

    def nsa(self, x, q, k, v):
        """Its pooling starts as the mean."""
        return dense.nsa(q, k, v, self.heads("gates", x, 3).sigmoid(), 4, 4, 5, 2)

    def entries(self, name, x, values):
        overlap, dim = self.name == "csa", values.shape[3]
        if overlap:
            values = torch.cat([self.heads(f"{name}.ahead", x, dim), values], 3)
        gate, bias = self.heads(f"{name}.gate", x, values.shape[3]), self.weights[f"{name}.bias"]
        return self.rope(self.norm(f"{name}.norm", dense.compress(values, gate, bias, overlap)), 4)

    def hca(self, x, q, k, v, *index):
        out, loss = dense.csa(q, k, self.entries("entries", x, v), 4, 5, None, *index)
        return self.rope(out, -1), loss

    def csa(self, x, q, k, v):
        index_q, weight = self.lightning(x.detach(), 8)
        keys = self.entries("index_entries", x.detach(), self.heads("key", x.detach(), 8))
        return self.hca(x, q, k, v, (index_q, keys, weight), 3)

    def own(self, x, q, k, v):
        index_q, keys = (self.heads(name, x.detach(), 8) for name in ("query", "key"))
        scores, t = dense.dots(index_q, dense.means(keys, 4)), torch.arange(x.shape[1])[:, None]
        blocks = torch.arange(scores.shape[3])
        chosen = dense.best(scores, blocks < (t + 1) // 4, 3, blocks == t // 4)
        visible = dense.per_token(chosen, 4, len(t)) & dense.tril(len(t))
        p = dense.in_blocks(dense.weights(q, k, visible).mean(1, keepdim=True), 4).sum(4)
        loss = dense.divergence(p, scores, chosen & (blocks < (t + 1) // 4))
        return dense_attention(q, k, v, visible)[0], loss
