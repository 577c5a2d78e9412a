"""A suite: sweeps of cases, and the targets that their rows should meet."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flexattn_zoo import shipped
from flexattn_zoo.bench import case as cases
from flexattn_zoo.bench.case import Case, Shape, one_of, positive
from flexattn_zoo.bench.targets import Target

MAX_CASES = 10_000

_KEYS = ("title", "kind", "device", "threads", "processes", "imports", "all", "sweeps", "targets")
_COMMON = ("variants", "contenders", "tokens", "documents", "data", "repeats")
_SETTINGS = {
    "attention": (
        *_COMMON,
        *("batch", "shape", "dtype", "passes", "fresh", "learned", "memory", "together"),
        "known_as",
    ),
    "planner": (*_COMMON, "memory"),
    "layouts": (*_COMMON, "ranks", "packs"),
    "host": (*_COMMON, "batch", "shape", "dtype", "ranks", "learned", "together"),
    "tasks": (*_COMMON[:3], "repeats", "batch", "shape", "dtype", "memory", "together"),
}
_AXES = ("tokens", "batch", "shape", "dtype", "passes", "ranks")
_PEERS = {
    "cpu": ("sdpa-default", "sdpa-dense", "stock-flex"),
    "cuda": ("sdpa-cudnn", "sdpa-flash", "varlen", "te-fused", "sdpa-dense", "stock-flex"),
}


def default_contenders(kind: str, device: str, processes: int) -> tuple[str, ...]:
    if kind == "tasks":
        return ("auto",)
    if kind != "attention":
        return cases.CONTENDERS[kind]
    if processes > 1:
        return ("auto", *(name for name in cases.CONTENDERS[kind] if "/" in name))
    return ("auto", *_PEERS[device])


@dataclass(frozen=True)
class Suite:
    name: str
    sweeps: tuple[Mapping[str, Any], ...]
    title: str = ""
    kind: str = "attention"
    device: str | None = None
    threads: int | None = None
    processes: int | None = None
    imports: tuple[Path, ...] = ()
    targets: tuple[Target, ...] = ()

    def __post_init__(self) -> None:
        one_of("kind", self.kind, _SETTINGS)
        if self.device is not None:
            one_of("device", self.device, ("cpu", "cuda"))
        for key in ("threads", "processes"):
            if getattr(self, key) is not None:
                positive(key, getattr(self, key))
        for sweep in self.sweeps:
            for key in sweep:
                one_of(f"setting for {self.kind}", key, _SETTINGS[self.kind])

    def with_settings(self, settings: Mapping[str, Any]) -> Suite:
        """Targets were set for the suite's own inputs, so other inputs drop them."""
        sweeps = tuple({**sweep, **settings} for sweep in self.sweeps)
        kept = self.targets if settings.keys() <= {"repeats"} else ()
        return replace(self, sweeps=sweeps, targets=kept)

    def groups(self, device: str, processes: int, only: Collection[str] = ()) -> list[list[Case]]:
        """The cases; those of one group take turns, repeat by repeat."""
        groups, seen, counter = [], dict[tuple[Any, ...], Any](), itertools.count(1)
        for sweep in self.sweeps:
            found = []
            for case in _cases(self.kind, sweep, device, processes):
                if next(counter) > MAX_CASES:
                    raise ValueError(
                        f"a suite may have {MAX_CASES:,} cases, and its variants and sizes "
                        "combine to more; list fewer"
                    )
                # Settings given on the command line can make two sweeps overlap.
                new = tuple(name for name in case.contenders if _is_new(case, name, seen))
                found += [replace(case, contenders=new)] if new else []
            kinds = [[c for c in found if (c.passes == "step") == steps] for steps in (False, True)]
            groups += kinds if _flag(sweep, "together") else [[case] for case in found]
        names = list(dict.fromkeys(case.name for group in groups for case in group))
        wanted = {one_of("case", name, names) for name in only} or set(names)
        return [kept for group in groups if (kept := [c for c in group if c.name in wanted])]


def _is_new(case: Case, contender: str, seen: dict[tuple[Any, ...], Any]) -> bool:
    key = tuple(map(case.row(contender).get, cases.IDENTITY))
    inputs, is_new = [getattr(case, name, None) for name in cases.INPUTS], key not in seen
    if seen.setdefault(key, inputs) != inputs:
        raise ValueError(f"two cases with different inputs are called {case.name!r}; rename one")
    return is_new


def _listed(what: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values or value is None:
        raise ValueError(f"{what} is missing or empty")
    return values


def _flag(sweep: Mapping[str, Any], key: str, default: bool = False) -> bool:
    if not isinstance(value := sweep.get(key, default), bool):
        raise ValueError(f"{key} must be true or false, got {value!r}")
    return value


def _checked(axis: str, value: Any) -> Any:
    if axis == "shape":
        return str(Shape.parse(value))
    if axis in ("dtype", "passes"):
        return one_of(axis, value, cases.DTYPES if axis == "dtype" else cases.PASSES)
    return positive(axis, value)


def _cases(kind: str, sweep: Mapping[str, Any], device: str, processes: int) -> Iterator[Case]:
    given = sweep.get("contenders", default_contenders(kind, device, processes))
    data, documents = sweep.get("data", {}), sweep.get("documents", Case.documents)
    if not isinstance(data, Mapping):
        raise ValueError(f"data must map names to texts such as integers:8, got {data!r}")
    fixed: dict[str, Any] = {
        "dtype": "bfloat16" if device == "cuda" else "float32",
        "ranks": 8 if kind == "layouts" else processes,
        "documents": ",".join(map(str, _listed("documents", documents))),
        "packs": positive("packs", sweep.get("packs", 1)),
        "repeats": positive("repeats", sweep.get("repeats", 20 if device == "cuda" else 5)),
        "fresh": _flag(sweep, "fresh"),
        "memory": _flag(sweep, "memory", default=True),
        "data": {str(name): str(spec) for name, spec in data.items()},
        "learned": tuple(_listed("learned", sweep["learned"])) if "learned" in sweep else (),
    }
    cases.document_lengths(fixed["documents"], 1, seed=0)
    axes = {a: [_checked(a, v) for v in _listed(a, sweep[a])] for a in _AXES if a in sweep}
    longest = max(axes.get("tokens", [Case.tokens]))
    variants, known_as = (
        [*_variants(kind, sweep.get("variants"), longest)],
        sweep.get("known_as", {}),
    )
    if not isinstance(known_as, Mapping):
        raise ValueError(f"known_as must map cases' names to expressions, got {known_as!r}")
    for name in known_as:
        one_of("case in known_as", name, [name for name, *_ in variants])
    for name, variant, model in variants:
        fixed["known_as"] = str(known_as[name]) if name in known_as else None
        own = given.get(name) if isinstance(given, Mapping) else given
        listed = dict.fromkeys(map(str, _listed(f"contenders for {name}", own)))
        contenders = tuple(one_of("contender", c, cases.CONTENDERS[kind]) for c in listed)
        for values in itertools.product(*axes.values()):
            chosen = dict(zip(axes, values, strict=True))
            yield Case(kind, name, variant, contenders, **(fixed | model | chosen))


def _variants(kind: str, given: Any, tokens: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """(name, expression, settings that its config's model suggests)."""
    if not isinstance(given, Mapping):
        given = {str(text): text for text in _listed("variants", given)}
    for name, text in given.items():
        if not isinstance(text, str):
            raise ValueError(f"a variant must be an expression or a config's name, got {text!r}")
        if kind in ("planner", "tasks") or ("(" in text and not os.path.isfile(text)):
            yield str(name), text, {}
            continue
        from flexattn_zoo.variants.catalog.examples import example_or

        config, settings = shipped.config(example_or(text, tokens)), {}
        if (model := config.model) and model.heads and model.head_dim:
            sizes = (model.head_dim, model.v_head_dim or model.head_dim)
            settings["shape"] = str(Shape(model.heads, model.kv_heads or model.heads, *sizes))
        layers = list(dict.fromkeys(map(str, config.variants)))
        for layer in layers:
            yield str(name) if len(layers) == 1 else f"{name}: {layer}", layer, settings


def load(name: str) -> Suite:
    """The suite in a YAML file, or the shipped one of that name."""
    from flexattn_zoo.config import read_settings

    path = shipped.find("benchmarks", name)
    try:
        return _from_mapping(path, read_settings(path))
    except ValueError as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def _from_mapping(path: Path, content: Any) -> Suite:
    if not isinstance(content, Mapping):
        raise ValueError("a suite is a mapping with at least the key 'sweeps'")
    for key in content:
        one_of("key", key, _KEYS)
    shared, sweeps = content.get("all", {}), _listed("sweeps", content.get("sweeps"))
    if not all(isinstance(sweep, Mapping) for sweep in (shared, *sweeps)):
        raise ValueError("'all' and each sweep must be mappings, such as `variants: [causal()]`")
    imports, targets = (
        _listed(key, content[key]) if key in content else [] for key in ("imports", "targets")
    )
    return Suite(
        path.stem,
        tuple({**shared, **sweep} for sweep in sweeps),
        str(content.get("title") or ""),
        **{k: content[k] for k in ("kind", "device", "threads", "processes") if k in content},
        imports=tuple(path.parent / f"{str(file).removesuffix('.py')}.py" for file in imports),
        targets=tuple(map(Target.parse, targets)),
    )
