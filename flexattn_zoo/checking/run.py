"""`fz.check` itself: read the arguments, ask the oracle, and collect the findings."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.backends import CUDA_ONLY, NAMES
from flexattn_zoo.checking import functions, influence, kernels
from flexattn_zoo.checking import ranks as context_parallel
from flexattn_zoo.checking.comparing import Truth
from flexattn_zoo.checking.layer import Layer
from flexattn_zoo.checking.report import Finding, Report, Status, describe, guarded
from flexattn_zoo.checking.samples import Data, Sampler
from flexattn_zoo.formula.refusals import TraceError
from flexattn_zoo.planning.context import whole_number
from flexattn_zoo.planning.documents import Boundaries, integers
from flexattn_zoo.runtime.arguments import DTYPES
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, Variant
from flexattn_zoo.variants.registry import suggestion
from flexattn_zoo.variants.text import as_variant

MOST_RANKS = 64
_PROPERTIES = {
    "empty_rows": influence.empty_rows,
    "future": influence.future,
    "documents": influence.other_documents,
}


def check(
    variant: Variant | str | Callable[..., Any],
    lengths: int | Sequence[int] | None = None,
    *,
    inputs: Tensor | Sequence[Any] | Mapping[str, Any] | None = None,
    data: Data | None = None,
    cu_seqlens: Any = None,
    params: Mapping[str, Tensor] | None = None,
    forbid: str | Collection[str] | None = None,
    batch: int | None = None,
    heads: int = 4,
    kv_heads: int | None = None,
    head_dim: int = 16,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    backends: str | Collection[str] = NAMES,
    ranks: int = 2,
) -> Report:
    """Try a variant against dense float64 attention that calls its functions directly.

    With `inputs`, try a function or a module instead, such as one made of `fz.sparse`'s primitives.

    Args:
        inputs: Its arguments, in order or by name; the first tensor holds the tokens. It is also
            called with `data`, `cu_seqlens` and `params`, if given. It is held to be causal and to
            keep documents apart, unless `forbid` names less. `backends` is "auto" by default.
        lengths: By default 1, 127, 129, 256 and 321 tokens, or what the given tensors allow.
        data: The variant's data, or a function from a length to it. The catalog's has samples.
        cu_seqlens: Document boundaries; sampled if the variant reads them and none are given.
        params: Values for its learnable parameters; by default, random ones near the initial.
        forbid: Which of "future", "documents" and "empty_rows" fail the check. A mask may mean to
            show later tokens or other documents, or to leave rows empty, so otherwise that is a
            note. Influence from tokens that the mask hides always fails.
        batch: The rows of the given tensors, or 2.
        kv_heads: Half of `heads` if that is even, so that grouped heads are tried.
        dtype: Of the backends: bfloat16 on a GPU, float32 elsewhere. `reference` runs in float64.
        device: The GPU, if there is one.
        backends: Which to compare. Leaving out "flex" saves its compile time.
        ranks: How many context-parallel ranks to try, inside this process; 1 leaves that out.
    """
    if inputs is not None:
        return _check_function(**locals())
    try:
        variant = as_variant(variant)  # type: ignore[arg-type]
    except TypeError as error:
        hint = ". A function of tensors, or a module, needs inputs=(q, k, ...)"
        raise TypeError(f"{error}{hint * callable(variant)}") from None
    forbid = _among("forbid", forbid or (), _PROPERTIES)
    backends = _among("backends", backends, NAMES)
    ranks = whole_number("ranks", ranks, 1, MOST_RANKS)
    device, dtype = _placement(device, dtype)
    if device.type == "cpu" and backends == list(NAMES):
        backends = [name for name in NAMES if name not in CUDA_ONLY]
    sizes = _head_sizes(heads, kv_heads, head_dim)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        data = _with_boundaries({} if data is None else data, cu_seqlens)
        sampler = Sampler(variant, lengths, batch, sizes, data, params or {})
        truths, first = _ask_oracle(sampler, device)
        findings = [first]
        if truths:
            findings += _examine(sampler, truths, forbid, backends, dtype, ranks)
    setting = (
        f"batch {sampler.batch}, {sizes[0]} heads over {sizes[1]} of size {sizes[2]}, on {device}"
    )
    return Report(str(variant), setting, tuple(findings))


def _check_function(variant: Any, inputs: Any, forbid: Any, backends: Any, **rest: Any) -> Report:
    if isinstance(variant, Variant | str):
        raise ValueError("inputs are for a function or a module; a variant's are drawn at random")
    keywords = {name: rest.pop(name) for name in ("data", "cu_seqlens", "params")}
    for name, value in rest.items():
        if value != inspect.signature(check).parameters[name].default:
            raise ValueError(f"{name} is for variants; a function runs on its inputs as they are")
    if callable(keywords["data"]):
        raise TypeError("with inputs, data must map names to tensors of their length")
    return functions.check(
        Layer.of(variant, inputs, {name: x for name, x in keywords.items() if x is not None}),
        None if forbid is None else _among("forbid", forbid, functions.PROPERTIES),
        None if backends is NAMES else _among("backends", backends, ("auto", *NAMES)),
    )


def _among(option: str, given: str | Collection[str], known: Collection[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if name not in known:
            hint = suggestion(str(name), known)
            raise ValueError(f"{option} has the unknown {name!r}{hint} Choose {', '.join(known)}")
    return names


def _placement(device: Any, dtype: torch.dtype | None) -> tuple[torch.device, torch.dtype]:
    has_gpu = torch.cuda.is_available()
    if str(device).split(":")[0] not in ("None", "cpu", *["cuda"] * has_gpu):
        raise ValueError(f"device must be 'cpu', or 'cuda' where there is a GPU, got {device!r}")
    device = torch.device(device or ("cuda" if has_gpu else "cpu"))
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(str, DTYPES))}, got {dtype!r}")
    return device, dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)


def _head_sizes(heads: int, kv_heads: int | None, head_dim: int) -> tuple[int, int, int]:
    heads = whole_number("heads", heads, 1)
    kv_heads = (heads if heads % 2 else heads // 2) if kv_heads is None else kv_heads
    if heads % whole_number("kv_heads", kv_heads, 1):
        raise ValueError(f"heads={heads} must be a multiple of kv_heads={kv_heads}")
    return heads, kv_heads, whole_number("head_dim", head_dim, 1)


def _with_boundaries(data: Data, cu_seqlens: Any) -> Data:
    if cu_seqlens is None:
        return data
    cuts = integers("cu_seqlens", cu_seqlens)
    ids = Boundaries.from_cu_seqlens(cuts, int(cuts.max()) if cuts.numel() else 0).number
    given = data(ids.shape[1]) if callable(data) else data
    if DOCUMENT_IDS in given:
        raise ValueError("give cu_seqlens or data={'document_ids': ...}, not both")
    return {**given, DOCUMENT_IDS: ids}


def _ask_oracle(sampler: Sampler, device: torch.device) -> tuple[list[Truth], Finding]:
    """A variant may turn a length down with a ValueError, as one with a fixed canvas does."""
    truths = []
    declined: dict[int, Exception] = {}
    broken: dict[int, Exception] = {}
    for tokens in sampler.lengths:
        sample = sampler.draw(tokens)
        try:
            kernels.program_of(sample.cast(torch.float64, device))
            truths.append(Truth(sample, device))
        except Exception as error:
            is_deliberate = isinstance(error, ValueError) and not isinstance(error, TraceError)
            (declined if is_deliberate else broken)[tokens] = error
    ran = f"it runs at {_listed([t.sample.tokens for t in truths])} tokens"
    if errors := broken or ({} if truths else declined):
        message = f"at {_listed(errors)} tokens, {describe(errors[max(errors)])}"
        return truths, Finding("lengths", "FAIL", f"{ran}, but {message}" if truths else message)
    if declined:
        reason = declined[max(declined)]
        return truths, Finding(
            "lengths", "note", f"{ran}, but not at {_listed(declined)}: {reason}"
        )
    for term in sampler.variant.terms():
        for name, value in term.arguments.items():
            if type(value) is int and value >= sampler.lengths[-1] and name != "seed":
                hint = f"too few for {term.name}'s {name}={value} to show; try a smaller one"
                return truths, Finding("lengths", "note", f"{ran}, which may be {hint}")
    return truths, Finding("lengths", "pass", ran)


def _listed(numbers: Collection[int]) -> str:
    return ", ".join(map(str, numbers))


def _examine(
    sampler: Sampler,
    truths: list[Truth],
    forbid: list[str],
    backends: list[str],
    dtype: torch.dtype,
    ranks: int,
) -> Iterator[Finding]:
    yield (finite := influence.finite(truths))
    if finite.status == "FAIL":
        return  # nothing can be compared with NaN
    for topic, examine in _PROPERTIES.items():
        status: Status = "FAIL" if topic in forbid else "note"
        yield guarded(topic, examine, truths, status)
    for name in dict.fromkeys(backends):
        in_dtype = torch.float64 if name == "reference" else dtype
        yield guarded(name, kernels.compare, name, truths, in_dtype)
    yield guarded("decoding", kernels.decoding, truths[-1])
    if ranks > 1:
        yield guarded("ranks", context_parallel.compare, truths[-1], ranks)
    yield guarded("recompiles", kernels.recompiles, sampler, truths)
