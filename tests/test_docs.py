"""The manual's code runs, its commands and links exist, and its generated page is current."""

import importlib.util
import itertools
import multiprocessing
import os
import re
import runpy
import shlex
import sys
import types
from pathlib import Path
from urllib.parse import unquote

import pytest
import typer
from markdown_it import MarkdownIt
from PIL import Image

from flexattn_zoo.cli import app

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SECONDS_A_PAGE = 600


def tokens(page):
    for token in MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8")):
        yield token
        yield from token.children or ()


def blocks(page, *languages):
    return [t for t in tokens(page) if t.type == "fence" and t.info.strip() in languages]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


def run_page(page, log):
    os.chdir(ROOT)
    os.environ["MPLBACKEND"] = "agg"
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    for block in blocks(page, "python"):
        # Blank lines first, so that a traceback names the page's own line.
        code = compile("\n" * (block.map[0] + 1) + block.content, str(page), "exec")
        exec(code, vars(module))


@pytest.mark.slow
@each([page for page in PAGES if blocks(page, "python")])
def test_the_code_runs(page, tmp_path):
    if page.stem == "torchtitan" and not importlib.util.find_spec("torchtitan"):
        pytest.skip("needs the extra `titan`; `.ci/matrix titan` has it")
    # Torch is imported once; each page then gets a fork, so none can lean on another's names.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["flexattn_zoo.module", "pytest"])
    process = processes.Process(target=run_page, args=(page, tmp_path / "log"))
    process.start()
    try:
        process.join(SECONDS_A_PAGE)
    finally:
        process.kill()
    assert process.exitcode == 0, (tmp_path / "log").read_text()[-4000:]


def anchors(page):
    found = list(tokens(page))
    titles = (b.content for a, b in itertools.pairwise(found) if a.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each(PAGES)
def test_relative_links_lead_somewhere(page):
    links = set()
    for token in tokens(page):
        links |= {token.attrs[name] for name in ("href", "src") if name in token.attrs}
        if token.type.startswith("html"):
            links |= set(re.findall(r'(?:href|src)="([^"]*)"', token.content))
    known, broken = {}, []
    for link in sorted(link for link in links if not re.match(r"\w+:", link)):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if anchor and target.suffix == ".md" and target.exists():
            known[target] = known.get(target) or anchors(target)
        if not target.exists() or (anchor and anchor not in known.get(target, [anchor])):
            broken.append(link)
    assert not broken


@each(PAGES)
def test_commands_and_their_options_exist(page):
    texts = [block.content.replace("\\\n", " ") for block in blocks(page, "sh", "bash")]
    texts += [token.content for token in tokens(page) if token.type == "code_inline"]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in "\n".join(texts).splitlines():
        if target := re.match(r"make ([a-z][\w-]*)", line):
            assert target[1] in targets, line
        if arguments := re.search(r"(?:^|/)flexattn-zoo (.*)", line):
            words, command = shlex.split(arguments[1], comments=True), typer.main.get_command(app)
            assert words[0] in command.commands or words[0].startswith("-"), line
            while words and words[0] in getattr(command, "commands", ()):
                command = command.commands[words.pop(0)]
            # A group may hand its words on to a default command.
            takers = [command, *getattr(command, "commands", {}).values()]
            known = {o for c in takers for p in c.params for o in (*p.opts, *p.secondary_opts)}
            used = {word.partition("=")[0] for word in words if word.startswith("--")}
            assert used <= known | {"--help"}, line


def test_the_gallery_is_current():
    gallery = runpy.run_path(str(ROOT / "tools" / "gallery.py"))
    assert (ROOT / "docs/catalog.md").read_text("utf-8") == gallery["page"](), "run `make gallery`"
    stored = {}
    for path in gallery["PICTURES"].iterdir():
        with Image.open(path) as picture:
            stored[path.stem] = picture.info["Description"]
    wanted = {name: gallery["stamp"](name) for name in gallery["catalog"].__all__}
    assert stored == wanted, "run `make gallery`"
