import copy
import json
import pickle
import sys
from pathlib import Path

import pytest

import flexattn_zoo as fz
from flexattn_zoo import shipped
from flexattn_zoo.config import Config, ModelShape, load_config

SHIPPED = sorted((Path(__file__).parent.parent / "variants").glob("*.yaml"))
YAML = """\
# Two local layers, then a global one. Größe in tokens.
variant:
  - sliding_window(128) & alibi()
  - sliding_window(128) & alibi()  # again
  - causal()
backend: tiled
layout: balanced
allow_future: true
"""
LOCAL = fz.sliding_window(128) & fz.alibi()
EXPECTED = Config((LOCAL, LOCAL, fz.causal()), "tiled", layout="balanced", allow_future=True)
MAPPING = {
    "variant": [str(LOCAL), str(LOCAL), "causal()"],
    "backend": "tiled",
    "layout": "balanced",
    "allow_future": True,
}


def load(folder, content, name="attention.yaml"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path)


@pytest.mark.parametrize(
    "source", [LOCAL, str(LOCAL), [LOCAL], {"variant": LOCAL}, Config((LOCAL,))]
)
def test_every_kind_of_source_gives_the_same_config(source):
    assert load_config(source) == Config((LOCAL,))


def test_a_pattern_repeats_over_layers():
    config = load_config(MAPPING)
    assert [config.variant_for(i) for i in range(5)] == [LOCAL, LOCAL, fz.causal(), LOCAL, LOCAL]


def test_a_config_survives_copying_and_pickling():
    assert pickle.loads(pickle.dumps(EXPECTED)) == copy.deepcopy(EXPECTED) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", YAML.encode()),
        ("a.YML", YAML.encode()),
        ("no_suffix", YAML.encode()),
        ("with (brackets).yaml", YAML.encode()),
        ("bom.yaml", YAML.encode("utf-8-sig")),
        ("utf16.yaml", YAML.encode("utf-16")),
        ("crlf.yaml", YAML.replace("\n", "\r\n").encode()),
        ("marked.yaml", f"---\n{YAML.replace('true', 'True')}...\n".encode()),
        ("a.json", json.dumps(MAPPING).encode()),
        ("tabs.JSON", json.dumps(MAPPING, indent="\t").replace("\n", "\r\n").encode("utf-8-sig")),
        ("utf16.json", json.dumps(MAPPING).encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_load_the_same_however_they_were_saved(tmp_path, name, content):
    assert load(tmp_path, content, name) == load_config(str(tmp_path / name)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yaml", "", "holds no settings"),
        ("a.json", "\n", "holds no settings"),
        ("a.yaml", "# only a comment\n", "holds no settings"),
        ("a.yaml", "variant:\n\t- causal()\n", "line 2, column 1: .*tab.*use spaces"),
        ("a.yaml", "variant:causal()", "expected `key: value`"),
        ("a.yaml", "variant: causal()\nbackend:\xa0auto\nlayout: zigzag", "no-break space"),
        ("a.yaml", "Variant: causal()", "did you mean 'variant'"),
        ("a.yaml", "variant: causal()\nbackend: TILED", "did you mean 'tiled'"),
        ("a.yaml", "variant: causal()\nvariant: full()", "'variant' is given twice"),
        ("a.json", '{"variant": "causal()", "variant": "full()"}', "'variant' is given twice"),
        ("a.yaml", "variant: causal()\n---\nvariant: full()", "line 2.*single document"),
        ("a.yaml", "variant: [moba(32, 2), causal()]", "splits at every comma"),
        ("a.yaml", "variant:\nbackend: auto", "'variant' is missing or empty"),
        ("a.yaml", "variant: !!python/object/apply:os.getcwd []", "line 1.*constructor"),
        ("a.yaml", YAML.encode("cp1252"), "save it as UTF-8"),
        ("a.json", '{\n// why\n"variant": "causal()"}', "line 2.*JSON has no comments"),
        ("a.json", '{"variant": "causal()",}', "line 1, column 2[34]"),
        ("a.json", '["causal()"]', "expected `key: value`"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        load(tmp_path, content, name)


def test_a_missing_file_is_not_taken_for_an_expression(tmp_path):
    with pytest.raises(ValueError, match=r"gone\.yaml: cannot read the config: No such file"):
        load_config(str(tmp_path / "gone.yaml"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layuot": "zigzag"}, "unknown key 'layuot'; did you mean 'layout'"),
        ({"allow-future": True}, "did you mean 'allow_future'"),
        ({"layout": "zig-zag"}, "did you mean 'zigzag'"),
        ({"exchange": "allgather"}, "did you mean 'all_gather'"),
        ({"backend": None}, "unknown backend None"),
        ({"backend": ["flex"]}, "unknown backend"),
        ({"variant": "sliding_windw(4)"}, "sliding_window"),
        ({"variant": []}, "empty list"),
        ({"variant": {"sliding_window": 4}}, "must be an expression"),
        ({"allow_future": "false"}, "must be true or false"),
        ({"compile": 1}, "must be true or false"),
        ({"overlap": {"al_gather": True}}, "did you mean 'all_gather'"),
        ({"model": "gemma"}, "model must be a mapping"),
        ({"model": {"kv_head": 2}}, "did you mean 'kv_heads'"),
        ({"model": {"heads": 2.5}}, "model.heads must be a positive integer"),
        ({"model": {"heads": True}}, "model.heads must be a positive integer"),
        ({"model": {"scale": "1/16"}}, "model.scale must be a positive number"),
        ({"model": {"name": 3.1}}, "model.name must be text"),
        ({"imports": "no_such_file.py"}, "there is no file"),
        ({"imports": ["no_such.module"]}, "there is no module 'no_such.module'"),
        ({"imports": [3]}, "files or module names"),
    ],
)
def test_bad_settings_are_refused_with_the_nearest_match(settings, cause):
    with pytest.raises(ValueError, match=cause):
        load_config({"variant": "causal()"} | settings)


def test_the_model_section(tmp_path):
    config = load(
        tmp_path, "variant: causal()\nmodel: {name: Tiny, heads: 8, layers: , scale: 625e-4}"
    )
    assert config.model == ModelShape(name="Tiny", heads=8, scale=0.0625)


def test_a_host_refuses_only_the_keys_that_are_set():
    EXPECTED.refuse("exchange", "overlap", "compile", host="It")
    with pytest.raises(ValueError, match="It cannot honour the config key 'layout'"):
        EXPECTED.refuse("exchange", "layout", host="It")


OWN_VARIANT = """
import flexattn_zoo as fz

with open(__file__ + ".runs", "a") as runs:
    runs.write("x")

@fz.mask
def {name}(b, h, q, k, *, step: int):
    return (q - k) % step == 0
"""


def test_a_file_of_variants_is_found_beside_the_config_and_runs_once(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_VARIANT.format(name="from_a_file"))
    for _ in range(2):
        config = load(tmp_path, "variant: causal() & from_a_file(step=2)\nimports: [mine.py]")
    assert [term.name for term in config.variant_for(0).terms()] == ["causal", "from_a_file"]
    assert (tmp_path / "mine.py.runs").read_text() == "x"


def test_a_module_of_variants(tmp_path, monkeypatch):
    (tmp_path / "my_module_of_variants.py").write_text(OWN_VARIANT.format(name="from_a_module"))
    monkeypatch.syspath_prepend(tmp_path)
    config = load_config({"imports": "my_module_of_variants", "variant": "from_a_module(step=3)"})
    assert config.variant_for(0) == sys.modules["my_module_of_variants"].from_a_module(step=3)


def test_an_imported_file_s_own_error_is_not_hidden(tmp_path):
    (tmp_path / "broken.py").write_text("import a_package_that_is_absent")
    for _ in range(2):
        with pytest.raises(ModuleNotFoundError, match="a_package_that_is_absent"):
            load(tmp_path, "variant: causal()\nimports: broken.py")


def test_select_is_a_pattern_of_methods_with_their_defaults(tmp_path):
    entries = "[none, nsa, {method: dsa, count: 8, loss_weight: 1e-2}]"
    config = load(tmp_path, f"variant: causal()\nselect: {entries}")
    assert [str(config.selection_for(layer)) for layer in (3, 4, 5)] == [
        "None",
        "NSA(count=16, block=64, window=512, stride=None)",
        "DSA(count=8, heads=64, dim=128, loss='sparse', loss_weight=0.01)",
    ]
    assert load_config({"variant": "causal()", "select": [None]}) == load_config("causal()")
    with pytest.raises(ValueError, match="cannot honour the config key 'select'"):
        shipped.config("dsa")


@pytest.mark.parametrize(
    ("select", "cause"),
    [
        ("DSA", "unknown select method 'DSA'; did you mean 'dsa'"),
        (True, "unknown select method True"),
        ({"count": 8}, "needs a `method`"),
        ({"method": "dsa", "cuont": 8}, "unknown DSA option 'cuont'; did you mean 'count'"),
        ({"method": "nsa", "loss_weight": 1}, "unknown NSA option 'loss_weight'"),
        ({"method": "dsa", "count": 0}, "count must be a positive integer"),
        ({"method": "nsa", "stride": 1.5}, "stride must be a positive integer"),
        ({"method": "dsa", "loss": "Dense"}, "did you mean 'dense'"),
        ({"method": "dsa", "loss_weight": -1}, "loss_weight must be a number, 0 or more"),
        ("BestBlocks", "BestBlocks needs count"),
        ({"method": "BestBlocks", "count": "8"}, "count must be of type int"),
    ],
    ids=str,
)
def test_a_senseless_selection_is_named(select, cause):
    imports = [SHIPPED[0].with_name("my_selector.py")]
    with pytest.raises(ValueError, match=cause):
        load_config({"variant": "causal()", "select": select, "imports": imports})


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_configs_load(path):
    assert all(isinstance(variant, fz.Variant) for variant in load_config(path).variants)


@pytest.mark.parametrize("name", ["./mine", "sub/../mine", "./mine.py", "~/mine"])
def test_a_path_among_the_imports_is_a_file_with_or_without_its_suffix(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.py").write_text(OWN_VARIANT.format(name="by_path"))
    config = load(tmp_path, f"imports: [{name}]\nvariant: by_path(step=2)")
    assert str(config.variant_for(0)) == "by_path(2)"
    assert (tmp_path / "mine.py.runs").read_text() == "x"


@pytest.mark.parametrize("name", ["./gone", ".gone", "..", "", "a b", "~nobody_here/a", "/" * 5000])
def test_an_import_that_names_no_module_is_a_missing_file(name):
    with pytest.raises(ValueError, match="imports: there is no file"):
        load_config({"variant": "causal()", "imports": [name]})


def aliases(first, form, levels=10, uses=10):
    lines = (f"a{n + 1}: &a{n + 1} " + form % ", ".join([f"*a{n}"] * uses) for n in range(levels))
    return "\n".join([f"a0: &a0 {first}", *lines, f"variant: *a{levels}"])


TOO_BIG = {
    "lists.yaml": ("variant: " + "[" * 5000 + "]" * 5000, "nested 32 deep"),
    "lists.json": ('{"variant": ' + "[" * 5000 + "]" * 5000 + "}", "nested 32 deep"),
    "parsable.json": ('{"variant": ' + "[" * 40 + "]" * 40 + "}", "nested 32 deep"),
    "blocks.yaml": ("variant:\n" + "- " * 5000 + "a", "nested 32 deep"),
    "itself.yaml": ("variant: &a [*a]", "nested 32 deep"),
    "chain.yaml": (aliases("x", "[%s]", 100, 1), "nested 32 deep"),
    "aliases.yaml": (aliases("x", "[%s]"), "20,000 values"),
    "merges.yaml": (aliases("{x: 1}", "{<<: [%s]}"), "20,000 values"),
    "as_a_key.yaml": (aliases("x", "[%s]") + "\n? *a10\n: 1", "20,000 values"),
    "long_text.yaml": (aliases("x" * 10_000, "[%s]", 3), "1,000,000 characters"),
    "weights.yaml": ("#" * 1_000_001, "1,000,000 bytes"),
}


@pytest.mark.parametrize("name", TOO_BIG)
def test_a_file_beyond_the_limits_is_refused(tmp_path, name):
    content, cause = TOO_BIG[name]
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        load(tmp_path, content, name)


def test_the_limits_hold_for_a_mapping_too():
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(ValueError, match="nested 32 deep"):
        load_config({"variant": deep})


def test_aliases_and_merges_of_ordinary_size_load(tmp_path):
    layers = f"variant: [&local '{LOCAL}', {'*local, ' * 998}causal()]"
    config = load(tmp_path, layers + "\nmodel: {<<: {heads: 4}, layers: 1000}")
    assert config == Config((LOCAL,) * 999 + (fz.causal(),), model=ModelShape(heads=4, layers=1000))


@pytest.mark.parametrize(
    "value", ["2024-13-45", "!!bool maybe", "!!int ''", "!!timestamp x", "!!map [a]"]
)
def test_a_value_that_yaml_cannot_build_is_found_by_its_line(tmp_path, value):
    with pytest.raises(ValueError, match="line 2, column 15"):
        load(tmp_path, f"variant: causal()\nmodel: {{name: {value}}}")
