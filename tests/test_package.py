"""The package as it is installed and imported, and the direction of its own imports."""

import ast
import collections
import functools
import graphlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import flexattn_zoo as fz

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "flexattn_zoo"
# A part of the package may import those of earlier lines. Whatever is not listed sits on top.
LAYERS = [
    ["_torch", "__version__", "storage"],
    ["formula", "compiler"],
    ["variants"],
    ["planning"],
    ["backends"],
    ["runtime"],
    ["functional"],
    ["parallel"],
    ["sparse"],
    ["module", "config", "trees", "observing"],
    ["megatron", "hf", "titan"],
]
HOSTS = ["megatron", "torchtitan", "transformer_engine", "transformers"]
EXTRAS = [*HOSTS, "attn_gym", "IPython", "ipywidgets", "nbformat", "hypothesis", "pytest"]


def run(*command, cwd, **environment):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=clean | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **options)


def blocking(folder, modules):
    """A folder for PYTHONPATH, under which `modules` seem not to be installed."""
    folder.mkdir()
    code = f"import sys\nsys.modules.update(dict.fromkeys({modules}))\n"
    (folder / "sitecustomize.py").write_text(code)
    return folder


def install(source, target):
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--quiet"]
    run(sys.executable, "-m", "pip", "install", *options, "--target", target, source, cwd=ROOT)
    return target


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files, committed elsewhere."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "all"]):
        run("git", *settings, *words, cwd=copy)
    return copy


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "git":
        return install(f"git+{repository.as_uri()}", folder / "site")
    # This builds the wheel from the source archive, and so tests both.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=repository)
    return install(next(folder.glob("*.whl")), folder / "site")


@pytest.mark.slow
def test_an_install_holds_the_package_its_configs_and_its_licence(installed, repository):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    package = installed / "flexattn_zoo"
    assert {Path("py.typed"), *files(repository / "flexattn_zoo")} <= files(package)
    for kind in ("variants", "benchmarks"):
        assert files(repository / kind) == files(package / "_shipped" / kind)
    assert "MIT License" in next(installed.glob("*.dist-info/licenses/LICENSE")).read_text()
    assert [path.name for path in installed.glob("*/__init__.py")] == ["__init__.py"]


@pytest.mark.slow
def test_help_answers_without_torch(installed, tmp_path):
    path = f"{installed}{os.pathsep}{blocking(tmp_path / 'block', ['torch', 'matplotlib'])}"
    script = installed / "bin" / "flexattn-zoo"
    for words in ([], ["bench"], ["show"]):
        assert "Usage: flexattn-zoo" in run(script, *words, "--help", cwd=tmp_path, PYTHONPATH=path)


@pytest.mark.slow
def test_every_command_runs_outside_the_checkout_without_the_extras(installed, tmp_path):
    code = """
        import shlex
        import flexattn_zoo
        from flexattn_zoo.cli import app

        print(flexattn_zoo.__file__)
        for line in [
            "list",
            "show gemma2 --tokens 512 --out picture.png",
            "explain my_variant --tokens 512 --ranks 2 --data tokens.pt",
            "check 'sliding_window(8)' --backend tiled",
            "bench --suite sparse --only window --tokens 256 --repeats 1 --backend tiled "
            "--peer te-fused --json results.json",
        ]:
            assert not app(shlex.split(line), standalone_mode=False), line
    """
    torch.save({"tokens": torch.zeros(1, 512, dtype=torch.int64)}, tmp_path / "tokens.pt")
    path = f"{installed}{os.pathsep}{blocking(tmp_path / 'block', EXTRAS)}"
    printed = python(code, cwd=tmp_path, PYTHONPATH=path)
    assert printed.startswith(str(installed))
    assert "gpt_oss" in printed and "imbalance" in printed
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert {row["contender"] for row in rows if row["status"] == "ok"} == {"tiled"}


@pytest.mark.slow
def test_importing_loads_no_host_and_changes_nothing_global():
    code = f"""
        import logging, os, random, sys, warnings
        import flexattn_zoo
        assert "torch" not in sys.modules

        import numpy, torch, torch._dynamo, torch._inductor.config
        import torch.nn.attention.flex_attention
        import rich.style  # draws a random number of its own

        def state():
            configs = torch._dynamo.config, torch._inductor.config, torch._functorch.config
            modules = torch, torch.Tensor, torch.nn.functional, torch.cuda, torch.distributed
            return {{
                "environment": dict(os.environ),
                "path": (list(sys.path), list(sys.meta_path), sys.getrecursionlimit()),
                "warnings": list(warnings.filters),
                "logging": (logging.root.level, list(logging.root.handlers)),
                "random": (random.getstate(), torch.get_rng_state().tolist()),
                "numpy": (numpy.geterr(), numpy.random.get_state()[1].tolist()),
                "defaults": (torch.get_default_dtype(), torch.get_default_device()),
                "modes": (torch.is_grad_enabled(), torch.get_float32_matmul_precision()),
                "threads": torch.get_num_threads(),
                "cuda": torch.cuda.is_initialized(),
                "compiler": [repr(config.get_config_copy()) for config in configs],
                "patches": [[id(f) for f in vars(m).values() if callable(f)] for m in modules],
            }}

        state()
        before = state()
        from flexattn_zoo import *
        import flexattn_zoo.cli, flexattn_zoo.config, flexattn_zoo.megatron
        print([name for name, value in state().items() if value != before[name]])
        print(sorted(sys.modules.keys() & {{"matplotlib", *{HOSTS}}}))
    """
    assert python(code, cwd=ROOT).split("\n") == ["[]", "[]", ""]


@functools.cache
def names_used(path):
    """The full name of everything that a file imports, or reaches through an import."""
    nodes, aliases, names = list(ast.walk(ast.parse(path.read_bytes()))), {}, set()
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                first = alias.name.partition(".")[0]
                aliases[alias.asname or first] = alias.name if alias.asname else first
                names.add(alias.name)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            for alias in node.names:
                name = ".".join(filter(None, [*package, node.module, alias.name]))
                aliases[alias.asname or alias.name] = name
                names.add(name)
    for node in nodes:
        rest = []
        while isinstance(node, ast.Attribute):
            node, rest = node.value, [node.attr, *rest]
        if rest and isinstance(node, ast.Name) and node.id in aliases:
            names.add(".".join([aliases[node.id], *rest]))
    return names


def test_imports_point_left_only():
    depth = {name: n for n, layer in enumerate(LAYERS) for name in layer}
    homes, wrong = {name: home.partition(".")[0] for name, home in fz._homes().items()}, set()
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in names_used(path) if own in depth else ():
            first, *rest = name.split(".")
            if first == "flexattn_zoo" and rest:
                other = homes.get(rest[0], rest[0])
                if other != own and depth.get(other, len(LAYERS)) >= depth[own]:
                    wrong.add(f"{path.relative_to(ROOT)}: {name}")
    assert not wrong


@pytest.mark.parametrize("depth", [None, 3, 2], ids=["modules", "inner_packages", "subpackages"])
def test_no_imports_form_a_circle(depth):
    """Imports inside functions and those for types count too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    del paths["flexattn_zoo"]  # it only forwards names, each of which counts as its home's
    homes = {f"flexattn_zoo.{name}": f"flexattn_zoo.{home}" for name, home in fz._homes().items()}

    def module_of(name):
        while name and name not in paths:
            name = homes.get(name) or name.rpartition(".")[0]
        return name

    def part_of(module):
        return ".".join(module.split(".")[:depth])

    imports = collections.defaultdict(set)
    for module, path in paths.items():
        own = part_of(module)
        imports[own] |= {part_of(module_of(name)) for name in names_used(path)} - {own, ""}
    assert "flexattn_zoo.functional" in imports["flexattn_zoo.module"]  # the search finds them
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


@pytest.mark.parametrize(
    ("library", "home"),
    [
        ("torch", "_torch.py"),
        ("megatron", "megatron/_private.py"),
        ("torchtitan", "titan/_private.py"),
    ],
)
def test_private_names_have_one_home(library, home):
    def private_names(path):
        for name in names_used(path):
            first, *rest = name.split(".")
            if first == library and any(p.startswith("_") and not p.endswith("__") for p in rest):
                yield f"{path.relative_to(ROOT)}: {name}"

    assert library != "torch" or list(private_names(PACKAGE / home))  # the search finds them
    others = {*PACKAGE.rglob("*.py"), *ROOT.glob("parallel/*.py")} - {PACKAGE / home}
    assert not [found for path in others for found in private_names(path)]
