"""A model's attention as data: an expression, a mapping, or a YAML or JSON file."""

import dataclasses
import difflib
import hashlib
import importlib
import importlib.util
import inspect
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from flexattn_zoo.backends import NAMES
from flexattn_zoo.parallel.layouts import LAYOUTS
from flexattn_zoo.parallel.sharded import EXCHANGES
from flexattn_zoo.sparse.modules import Selector, Size, Weight, selectors
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.text import parse

__all__ = ["Config", "ModelShape", "load_config"]

ENVIRONMENT_VARIABLE = "FLEXATTN_ZOO_CONFIG"
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1_000_000, 20_000, 32

_TOO_DEEP = f"lists and mappings may be nested {MAX_DEPTH} deep, and these go deeper"
_TOO_MANY = (
    f"a config may hold {MAX_VALUES:,} values and {MAX_BYTES:,} characters, and this one holds "
    "more; a YAML alias counts as all that it stands for"
)
_SUFFIXES = (".yaml", ".yml", ".json")
_CHOICES = {
    "backend": ("auto", *NAMES),
    "layout": LAYOUTS,
    "exchange": EXCHANGES,
}
_FLAGS = ("allow_future", "compile")
_KEYS = ("variant", "select", "imports", *_CHOICES, *_FLAGS, "overlap", "model")
_METHODS = ("auto", "chunked", "async_tp", "te")
_TE_NAMES = {
    "ub_overlap_ag": "all_gather",
    "ub_overlap_rs": "reduce_scatter",
    "ub_overlap_rs_dgrad": "reduce_scatter_dgrad",
    "ub_bulk_dgrad": "bulk",
    "ub_bulk_wgrad": "bulk",
}


@dataclass(frozen=True)
class Overlap:
    """The config's `overlap` mapping: which transfers are pipelined with a product, and how."""

    method: str = "auto"
    all_gather: bool = True  # column-parallel forward and row-parallel backward
    reduce_scatter: bool = True  # row-parallel forward
    reduce_scatter_dgrad: bool | None = None  # column-parallel backward, pipelined
    bulk: bool | None = None  # column-parallel backward, each whole transfer behind a product
    mlp: bool = False  # a dense MLP's two projections too

    def __post_init__(self) -> None:
        if self.method not in _METHODS:
            raise ValueError(
                f"overlap.method is {self.method!r}; choose from {', '.join(_METHODS)}"
            )
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            if not isinstance(value, bool) and value is not field.default:
                raise ValueError(f"overlap.{field.name} must be true or false, not {value!r}")
        if self.reduce_scatter_dgrad and self.bulk:
            raise ValueError(
                "overlap.reduce_scatter_dgrad and overlap.bulk conflict: the input gradient is "
                "reduce-scattered once, either in pieces during its own product "
                "(reduce_scatter_dgrad) or whole during the weight gradient's (bulk). Keep one."
            )

    @classmethod
    def parse(cls, value: Any) -> "Overlap | None":
        """Read `true`, `false`, a method or a mapping of options; None stands for no overlap."""
        if value is None or isinstance(value, cls):
            return value
        if isinstance(value, bool):
            return cls() if value else None
        if value in _METHODS:
            return cls(value)
        names = [field.name for field in fields(cls)]
        if not isinstance(value, Mapping):
            raise ValueError(
                f"overlap must be true, false or a mapping of {', '.join(names)}, not {value!r}"
            )
        for key in value:
            if key not in names:
                nearest = _TE_NAMES.get(key) or difflib.get_close_matches(str(key), names, 1, 0)[0]
                raise ValueError(
                    f"overlap has no option {key!r}; did you mean {nearest!r}? "
                    f"The options are {', '.join(names)}."
                )
        return cls(**value)

    def schedule(self, side: str) -> tuple[str, str]:
        """How a "column" or "row" map moves its activations, forward and backward."""

        def pipelined(wanted: bool) -> str:
            return self.method if wanted else "blocking"

        if side == "row":
            return pipelined(self.reduce_scatter), pipelined(self.all_gather)
        if self.bulk or (self.bulk is None and self.reduce_scatter_dgrad is False):
            return pipelined(self.all_gather), "bulk"
        return pipelined(self.all_gather), pipelined(self.reduce_scatter_dgrad is not False)


@dataclass(frozen=True)
class ModelShape:
    """The published model that a config describes. Benchmarks read it; hosts have their own."""

    name: str | None = None
    source: str | None = None
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    v_head_dim: int | None = None
    layers: int | None = None
    scale: float | None = None


@dataclass(frozen=True)
class Selection:
    """An entry of the config's `select`: a selector's class, and all its options."""

    method: type[Selector]
    options: dict[str, Any] = dataclasses.field(hash=False)

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"{self.method.__name__}({options})"

    @classmethod
    def parse(cls, entry: Any) -> "Selection | None":
        """Read a method's name, or a mapping of `method` and its options; "none" is None."""
        if entry is None or entry == "none":
            return None
        given = dict(entry) if isinstance(entry, Mapping) else {"method": entry}
        if (method := given.pop("method", None)) is None:
            raise ValueError("select needs a `method`; write, say, `{method: dsa, count: 512}`")
        if not (isinstance(method, type) and issubclass(method, Selector)):
            _require_known(method, selectors, "select method")
            method = selectors[method]
        _, *declared = inspect.signature(method).parameters.values()
        known = {p.name: p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        kinds = get_type_hints(method.__init__, include_extras=True)
        for name, value in given.items():
            _require_known(name, ["method", *known], f"{method.__name__} option")
            given[name] = _option(f"select.{name}", value, kinds.get(name))
        options = {name: given.get(name, p.default) for name, p in known.items()}
        if missing := [name for name, value in options.items() if value is inspect.Parameter.empty]:
            raise ValueError(f"select: {method.__name__} needs {' and '.join(missing)}")
        return cls(method, options)


def _option(name: str, value: Any, kind: Any) -> Any:
    """`value`, checked against a selector's annotation if that is a plain one."""
    if get_origin(kind) in (Union, UnionType) and get_args(kind)[1:] == (NoneType,):
        return None if value is None else _option(name, value, get_args(kind)[0])
    if get_origin(kind) is Literal and value not in get_args(kind):
        _require_known(value, [*map(str, get_args(kind))], name)
    if kind in (float, Weight):
        if not math.isfinite(number := _number(value)) or (kind == Weight and number < 0):
            raise ValueError(
                f"{name} must be a number{', 0 or more' * (kind == Weight)}, not {value!r}"
            )
        return number
    if kind == Size and (type(value) is not int or value < 1):
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    if kind in (int, bool, str) and type(value) is not kind:
        raise ValueError(f"{name} must be of type {kind.__name__}, not {value!r}")
    return value


@dataclass(frozen=True)
class Config:
    """What `load_config` returns. A `layout` or `exchange` of None leaves it to the host."""

    variants: tuple[Variant, ...]
    backend: str = "auto"
    layout: str | None = None
    exchange: str | None = None
    allow_future: bool = False
    compile: bool = False
    overlap: Overlap | None = None
    model: ModelShape | None = None
    select: tuple[Selection | None, ...] = ()

    def variant_for(self, layer_index: int) -> Variant:
        """The variant of a layer, counted from 0: `variants` repeats over the layers."""
        return self.variants[layer_index % len(self.variants)]

    def selection_for(self, layer_index: int) -> Selection | None:
        """How that layer learns which keys to read, if it does: `select` repeats likewise."""
        return self.select[layer_index % len(self.select)] if self.select else None

    def refuse(self, *keys: str, host: str) -> None:
        """Raise if the config sets any of `keys`, which `host` cannot honour."""
        for field in fields(self):
            if field.name in keys and getattr(self, field.name) != field.default:
                raise ValueError(f"{host} cannot honour the config key {field.name!r}; remove it")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Config":
        return self  # hosts copy their specs, and variants may hold tensors that must stay shared


ConfigSource = Config | Variant | str | os.PathLike[str] | Mapping[str, Any] | list[Variant | str]


def load_config(source: ConfigSource) -> Config:
    """Read a variant, an expression, a list of either, a mapping, or a YAML or JSON file's path.

    The key `imports` runs the Python files that it names. Nothing else is evaluated.
    """
    if isinstance(source, Config):
        return source
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _names_a_file(source)):
        path = Path(source).expanduser()
        try:
            return _from_mapping(_read(path), path.parent)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error.__cause__
    return _from_mapping(source if isinstance(source, Mapping) else {"variant": source}, Path())


def _names_a_file(text: str) -> bool:
    return text.lower().endswith(_SUFFIXES) or ("(" not in text and os.path.isfile(text))


def _from_mapping(settings: Mapping[str, Any], folder: Path) -> Config:
    _require_small(settings)
    for key in settings:
        _require_known(key, _KEYS, "key")
    if settings.get("variant") is None:
        raise ValueError("the key 'variant' is missing or empty; write, say, `variant: causal()`")
    options = {key: settings[key] for key in (*_CHOICES, *_FLAGS) if key in settings}
    for key, value in options.items():
        if key in _CHOICES:
            _require_known(value, _CHOICES[key], key)
        elif not isinstance(value, bool):
            raise ValueError(f"{key} must be true or false, without quotes, not {value!r}")
    overlap, model = Overlap.parse(settings.get("overlap")), _model_shape(settings.get("model"))
    for name in _as_list(settings.get("imports") or []):
        _import(name, folder)
    select = tuple(map(Selection.parse, _as_list(settings.get("select"))))
    options |= {"overlap": overlap, "model": model, "select": select if any(select) else ()}
    return Config(_variants(settings["variant"]), **options)


def _require_known(name: Any, known: Collection[str], kind: str) -> None:
    if isinstance(name, str) and name in known:
        return
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else "."
    raise ValueError(f"unknown {kind} {name!r}{hint} The choices are {', '.join(known)}.")


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _variants(value: Any) -> tuple[Variant, ...]:
    entries = _as_list(value)
    if not entries:
        raise ValueError("variant is an empty list; give at least one expression")
    for entry in entries:
        if not isinstance(entry, Variant | str):
            raise ValueError(
                "variant must be an expression such as 'sliding_window(1024) & alibi()', or a "
                f"list of them, not {entry!r}"
            )
        if len(entries) > 1 and isinstance(entry, str) and entry.count("(") > entry.count(")"):
            raise ValueError(
                f"variant entry {entry!r} is cut short. Inside [...], YAML splits at every comma: "
                "quote the expression, or give each its own '- ' line"
            )
    return tuple(parse(entry) if isinstance(entry, str) else entry for entry in entries)


def _model_shape(settings: Any) -> ModelShape | None:
    if settings is None:
        return None
    names = [field.name for field in fields(ModelShape)]
    if not isinstance(settings, Mapping):
        raise ValueError(f"model must be a mapping of {', '.join(names)}, not {settings!r}")
    shape = dict(settings)
    for key, value in settings.items():
        _require_known(key, names, "model key")
        if value is None:
            continue
        if key in ("name", "source"):
            if not isinstance(value, str):
                raise ValueError(f"model.{key} must be text, not {value!r}; put it in quotes")
        elif key == "scale":
            shape[key] = _positive_number(value)
        elif type(value) is not int or value < 1:
            raise ValueError(f"model.{key} must be a positive integer, not {value!r}")
    return ModelShape(**shape)


def _number(value: Any) -> float:
    try:
        return float(str(value))  # YAML reads 1e-2 as text
    except ValueError:
        return math.nan


def _positive_number(value: Any) -> float:
    if not 0 < (number := _number(value)) < math.inf:
        raise ValueError(f"model.scale must be a positive number, not {value!r}")
    return number


def _import(name: Any, folder: Path) -> None:
    """Run a file, found beside the config, or import a module; each once in a process."""
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"imports lists Python files or module names, not {name!r}")
    if isinstance(name, str) and re.fullmatch(r"(?!.*\.py$)[\w-]+(\.[\w-]+)*", name):
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the module exists, and one of its own imports does not
            raise ValueError(
                f"imports: there is no module {name!r}; a file's name must end in .py"
            ) from None
        return
    file = os.path.expanduser(name).removesuffix(".py") + ".py"
    path = Path(os.path.realpath(folder / file))
    if not os.path.isfile(path):
        raise ValueError(f"imports: there is no file {path}; paths start at the config's folder")
    module_name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if module_name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec and spec.loader
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise


def _read(path: Path) -> Mapping[str, Any]:
    settings = read_settings(path)
    if settings is None:
        raise ValueError("the file holds no settings; it needs at least `variant: causal()`")
    if not isinstance(settings, Mapping):
        raise ValueError(
            f"expected `key: value` lines such as `variant: causal()`, found {settings!r:.80}"
        )
    return settings


def read_settings(path: Path) -> Any:
    """What a YAML or JSON file holds, if that is within the limits."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)  # both parsers detect a BOM and UTF-16 themselves
    except OSError as error:
        raise ValueError(f"cannot read the config: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"a config may have {MAX_BYTES:,} bytes, and this file has more")
    is_json = path.suffix.lower() == ".json" and content.strip()
    try:
        return _require_small(_parse_json(content)) if is_json else _parse_yaml(content)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _require_small(settings: Any) -> Any:
    """A shared part counts at each use: ten lines of YAML aliases can spell a billion values."""
    level, values, characters = [settings], 0, 0
    for _ in range(MAX_DEPTH + 1):
        level = [x.value if isinstance(x, yaml.Node) else x for x in level]
        values += len(level)
        characters += sum(len(x) for x in level if isinstance(x, str))
        if values > MAX_VALUES or characters > MAX_BYTES:
            raise ValueError(_TOO_MANY)
        members = itertools.chain.from_iterable(map(_members, level))
        if not (level := list(itertools.islice(members, MAX_VALUES))):
            return settings
    raise ValueError(_TOO_DEEP)


def _members(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from itertools.chain(value, value.values())
    elif isinstance(value, list | tuple):
        for item in value:
            is_yaml_pair = isinstance(item, tuple) and item and isinstance(item[0], yaml.Node)
            yield from item if is_yaml_pair else [item]


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Both parsers would keep the last of two equal keys and say nothing."""
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice; keep one")
        mapping[key] = value
    return mapping


def _parse_json(content: bytes) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        is_comment = error.doc[error.pos : error.pos + 1] in ("/", "#")
        problem = "JSON has no comments; remove them or use YAML" if is_comment else error.msg
        raise ValueError(f"line {error.lineno}, column {error.colno}: {problem}") from None


class _Loader(yaml.SafeLoader):
    nodes = 0

    def fetch_flow_collection_start(self, token: Any) -> None:
        if self.flow_level > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)  # the scanner looks ahead, in quadratic time
        super().fetch_flow_collection_start(token)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nodes += 1
        if self.nodes > MAX_VALUES:
            raise ValueError(_TOO_MANY)  # reading on would take many seconds
        return super().compose_node(parent, index)

    def construct_document(self, node: Any) -> Any:
        return super().construct_document(_require_small(node))  # before `<<` copies anything

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            kind = node.tag.rpartition(":")[2]
            problem = f"{node.value!r:.80} is no valid {kind}; put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        if isinstance(node, yaml.MappingNode):
            _without_repeats((str(key.value), None) for key, _ in node.value)
        return super().construct_mapping(node, deep)


def _parse_yaml(content: bytes) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here; use spaces"
        elif "\N{NO-BREAK SPACE}".encode() in content:
            problem += ". The file has a no-break space (U+00A0), which YAML does not take for one"
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise ValueError(place + problem) from None
    except yaml.YAMLError:
        raise ValueError("the file is not UTF-8 or UTF-16 text; save it as UTF-8") from None
