"""Write an attention variant once; run it on a laptop, on a GPU and inside Megatron.

Names load on first use, so that the command line answers `--help` without importing torch.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "checking": ("Report", "check"),
    "explaining": ("Explanation", "explain"),
    "functional": ("attention",),
    "module": ("Attention",),
    "observing": ("Statistics", "observe"),
    "planning.plan": ("Plan", "plan"),
    "plots": ("plot",),
    "trees": ("PackedTree", "pack_tree"),
    "formula.refusals": ("TraceError",),
    "variants.algebra": ("Variant",),
    "variants.catalog.grids": ("tile_order",),
    "variants.definition": ("from_flex", "mask", "score"),
    "variants.params": ("param",),
    "variants.text": ("parse",),
}
_STARRED = ("variants.annotations", "variants.catalog")
_SUBPACKAGES = ("backends", "parallel", "sparse")

if TYPE_CHECKING:
    from flexattn_zoo import backends as backends
    from flexattn_zoo import parallel as parallel
    from flexattn_zoo import sparse as sparse
    from flexattn_zoo.checking import Report as Report
    from flexattn_zoo.checking import check as check
    from flexattn_zoo.explaining import Explanation as Explanation
    from flexattn_zoo.explaining import explain as explain
    from flexattn_zoo.formula.refusals import TraceError as TraceError
    from flexattn_zoo.functional import attention as attention
    from flexattn_zoo.module import Attention as Attention
    from flexattn_zoo.observing import Statistics as Statistics
    from flexattn_zoo.observing import observe as observe
    from flexattn_zoo.planning.plan import Plan as Plan
    from flexattn_zoo.planning.plan import plan as plan
    from flexattn_zoo.plots import plot as plot
    from flexattn_zoo.trees import PackedTree as PackedTree
    from flexattn_zoo.trees import pack_tree as pack_tree
    from flexattn_zoo.variants.algebra import Variant as Variant
    from flexattn_zoo.variants.annotations import *  # noqa: F403
    from flexattn_zoo.variants.catalog import *  # noqa: F403
    from flexattn_zoo.variants.catalog.grids import tile_order as tile_order
    from flexattn_zoo.variants.definition import from_flex as from_flex
    from flexattn_zoo.variants.definition import mask as mask
    from flexattn_zoo.variants.definition import score as score
    from flexattn_zoo.variants.params import param as param
    from flexattn_zoo.variants.text import parse as parse


def _module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def _homes() -> dict[str, str]:
    listed = _HOMES | {home: _module(home).__all__ for home in _STARRED}
    return {name: home for home, names in listed.items() for name in names}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted([*_homes(), *_SUBPACKAGES])
    if name in _SUBPACKAGES:
        return _module(name)
    # `from flexattn_zoo import cli` asks here first, and must not load torch.
    if (
        name.startswith("_")
        or importlib.util.find_spec(f"{__name__}.{name}")
        or name not in _homes()
    ):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_module(_homes()[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __getattr__("__all__")
