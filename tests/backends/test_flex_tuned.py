"""The tuning file: what it accepts, and which entry serves a call."""

import json
from dataclasses import replace

import pytest

from flexattn_zoo.backends.flex import tuned

CALL = tuned.Call({"gpu": "some", "pass": "forward"}, 4096, 4096, 8.0)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tuned.loaded.cache_clear()
    yield tmp_path / "flexattn_zoo" / "tuning.json"
    tuned.loaded.cache_clear()


def store(settings, **changes):
    tuned.store([tuned.Entry(replace(CALL, **changes), settings, "causal()", 1.0, 2.0)])


def found(**changes):
    return tuned.settings_for(replace(CALL, **changes))


def test_without_a_file_nothing_is_set_or_created(file):
    assert found() == {} and not file.parent.exists()


def test_an_entry_serves_its_own_kernel_at_similar_lengths():
    store({"BLOCK_M": 64})
    assert found() == found(q_len=2048, kv_len=8192) == {"BLOCK_M": 64}
    assert found(q_len=1) == found(kv_len=8193) == found(key=CALL.key | {"gpu": "other"}) == {}


def test_the_nearest_entry_decides_even_if_the_default_won_there():
    store({"BLOCK_M": 64})
    store({"BLOCK_M": 32}, tiles_per_row=2.0)
    store({}, q_len=8192, kv_len=8192)
    assert found(tiles_per_row=12.0) == {"BLOCK_M": 64}
    assert found(tiles_per_row=3.0) == {"BLOCK_M": 32}
    assert found(q_len=7000, kv_len=7000) == {}


def test_tuning_again_replaces_the_entry(file):
    store({"BLOCK_M": 64})
    store({"BLOCK_M": 32})
    assert [entry.settings for entry in tuned.read(file)] == [{"BLOCK_M": 32}]
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "has format version 2"),
        ("}", "", "is damaged"),
        ('"entries"', '"other"', "is damaged"),
        ('"BLOCK_M": 64', '"IS_DIVISIBLE": true', "is damaged"),
        ('"BLOCK_M": 64', '"BLOCK_M": "64"', "is damaged"),
        ('"forward"', '"backward"', "is damaged"),
        ('"q_len": 4096', '"q_len": 0', "is damaged"),
        ('"kv_len": 4096', '"kv_len": null', "is damaged"),
    ],
)
def test_a_bad_file_is_reported_unused_and_left_alone(file, old, new, message):
    store({"BLOCK_M": 64})
    file.write_text(text := file.read_text().replace(old, new))
    with pytest.warns(UserWarning, match=f"{message}.*default settings"):
        assert found() == {}
    with pytest.raises(ValueError, match=message):
        store({})
    assert file.read_text() == text


def test_the_format_is_the_documented_one(file):
    store({"USE_TMA": True})
    call = {"key": CALL.key, "q_len": 4096, "kv_len": 4096, "tiles_per_row": 8}
    entry = {"call": call, "settings": {"USE_TMA": True}, "variant": "causal()"}
    expected = {"format_version": 1, "entries": [entry | {"ms": 1, "default_ms": 2}]}
    assert json.loads(file.read_text()) == expected
