"""A transformers model on the pretend GPU beside the CPU's, for launched processes."""

import torch

import flexattn_zoo as fz
from tests.device.calls import CPU, HEADS, TOKENS, Outcome
from tests.pretend_counts import counting, counting_inside
from tests.pretend_gpu import install

KV_HEADS, HEAD_SIZE = 2, 16


def _model(text, device, backend, kind):
    from flexattn_zoo.hf import with_flex_attention
    from tests.test_hf import tiny

    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_SIZE}
    model = tiny("mistral" if kind == "branched" else "llama", **sizes)
    return with_flex_attention(model.to(device), {"variant": text, "backend": backend})


def _pass(model, kind, seed, device):
    ids = torch.randint(1, 64, (1, TOKENS), generator=torch.Generator().manual_seed(seed))
    index, cut = torch.arange(TOKENS)[None], 20 + 50 * seed
    tree = fz.pack_tree([ids[0, :cut], [*ids[0, :10].tolist(), 0, *ids[0, cut + 1 :].tolist()]])
    inputs = {
        "plain": {},
        "tree": {"input_ids": tree.input_ids, "position_ids": tree.position_ids},
        "padded": {"attention_mask": (index >= cut).long()},
        "packed": {"position_ids": torch.where(index >= cut, index - cut, index)},
        "branched": {"position_ids": torch.where(index >= cut, index - cut + 10, index)},
    }[kind]
    inputs = {name: x.to(device) for name, x in {"input_ids": ids, **inputs}.items()}
    if kind == "branched":
        inputs["flex_data"] = {"reply": (index >= 10).long() + (index >= cut)}
    if kind == "tree":
        inputs["flex_data"] = tree.data
    model.zero_grad()
    logits = model(**inputs, use_cache=False).logits
    (torch.cat(tree.log_probs(logits)) if kind == "tree" else logits).square().mean().backward()
    results = {"logits": logits.detach(), **{name: p.grad for name, p in model.named_parameters()}}
    return {name: x.cpu() for name, x in results.items()}


def llama(text, kind):
    """A second batch. The first layer plans, so the one after it is the warm one."""
    device = install()
    model = _model(text, device, "auto", kind)
    _pass(model, kind, 0, device)
    warm = [model.model.layers[1].self_attn.flex_attention]
    with counting() as whole, counting_inside(warm, TOKENS * KV_HEADS * HEAD_SIZE) as counts:
        got = _pass(model, kind, 1, device)
    expected = _pass(_model(text, CPU, "reference", kind), kind, 1, CPU)
    return Outcome(got, expected, counts, whole.in_package())
