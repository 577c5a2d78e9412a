import pytest
import torch
from matplotlib.image import imread
from typer.testing import CliRunner

from flexattn_zoo.cli import app
from flexattn_zoo.variants import catalog


def show(*arguments, charset="utf-8"):
    return CliRunner(charset=charset).invoke(app, ["show", *map(str, arguments)])


def picture(result, rows):
    """The last `rows` lines above the legend, a character a token."""
    assert result.exit_code == 0, result.output
    return [line.split()[-1][::2] for line in result.stdout.splitlines()[-rows - 1 : -1]]


def test_a_short_mask_is_drawn_token_by_token():
    assert picture(show("sliding_window(2)", "-n", 4), 4) == ["█···", "██··", "·██·", "··██"]


def test_a_terminal_without_block_characters_gets_ascii():
    assert picture(show("causal()", "-n", 2, charset="ascii"), 2) == ["#.", "##"]


def test_documents_give_the_length():
    assert picture(show("documents()", "--documents", "1,2"), 3) == ["█··", "·██", "·██"]
    for lengths in ("2", "2,0,5", "uniform:2:2"):
        drawn = picture(show("documents()", "--documents", lengths, "-n", 3), 3)
        assert drawn == ["██·", "██·", "··█"]


def test_tiles_and_a_zoom_into_a_million_tokens():
    assert picture(show("causal()", "-n", 256, "--view", "tiles"), 2) == ["▒·", "█▒"]
    part = "999999:1000002"
    result = show("chunked(1000)", "-n", 1 << 20, "--queries", part, "--keys", part)
    assert picture(result, 3) == ["█··", "·█·", "·██"]
    assert "query 999,999" in result.stdout


def test_a_score_change_is_shaded_and_its_range_given():
    result = show("causal() & alibi()", "-n", 4, "--head", 1)
    assert picture(result, 4) == ["█···", "▓█··", "▒▓█·", "░▒▓█"]
    assert "-0.75 to █ +0" in result.stdout and "head 1 of 8" in result.stdout


def test_own_variant_with_own_data(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import flexattn_zoo as fz\n"
        "@fz.mask\n"
        "def same_voice(b, h, q, k, *, voice):\n"
        "    return voice[b, q] == voice[b, k]\n"
    )
    arguments = ("same_voice()", "--import", tmp_path / "mine.py", "-n", 3)
    assert "give it with --data FILE" in show(*arguments).stderr
    torch.save({"voice": torch.tensor([[0, 1, 0]])}, tmp_path / "data.pt")
    assert picture(show(*arguments, "--data", tmp_path / "data.pt"), 3) == ["█·█", "·█·", "█·█"]


def test_weights_of_chosen_queries(tmp_path):
    k = torch.tensor([0.0, -3, -6, -9]).view(1, 1, 4, 1)
    torch.save({"q": torch.ones(1, 2, 4, 1), "k": k}, tmp_path / "qk.pt")
    result = show("causal()", "--qk", tmp_path / "qk.pt", "--head", 1, "--queries", "1,3")
    assert picture(result, 2) == ["█▓··", "█▓▒░"]


@pytest.mark.parametrize("name", catalog.__all__)
def test_every_catalog_name_draws_its_example(name):
    result = show(name)
    assert result.exit_code == 0, result.output
    assert set(result.stdout) & set("░▒▓█")


def test_sample_data_is_announced():
    assert "sample of document_ids; --documents" in show("documents(causal())").stderr


def test_a_plan_shows_owners_load_and_traffic():
    lines = show("causal()", "-n", 1024, "--ranks", 2, "--layout", "zigzag").stdout.splitlines()
    assert "rank 0 " + "█" * 16 + "·" * 32 + "█" * 16 in lines
    assert "rank 1 " + "█" * 64 + " 18 tiles" in lines
    assert "rank 1 ▒▒·· 256 keys" in lines


def test_each_layer_and_view_gets_a_panel_in_the_file(tmp_path):
    (tmp_path / "layers.yaml").write_text("variant: [documents(causal()), causal(), causal()]")
    out = tmp_path / "layers.png"
    result = show(tmp_path / "layers.yaml", "--view", "mask", "--view", "tiles", "-o", out)
    assert result.exit_code == 0, result.output
    assert imread(out).shape[:2] == (600, 4 * 675)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["causal()", "--view", "maks"], "did you mean 'mask'"),
        (["causal()", "--layout", "zigzag"], "--layout needs --ranks"),
        (["causal()", "--ranks", 2, "--head", 1], "without --head"),
        (["causal()", "--documents", "3,4"], "no variant reads them"),
        (["documents()", "--documents", "3;4"], "lengths such as 300,700"),
        (["documents()", "--documents", "uniform:3:4"], "needs --tokens"),
        (["causal()", "--keys", "1:2:3"], "a range such as"),
        (["causal()", "--data", __file__], "saved with torch.save"),
        (["causal()", "--out", "picture"], "must end in .png"),
        (["bias()", "-n", 100_000], "no sample of 'values'"),
    ],
)
def test_bad_input_is_one_line_with_the_cause(arguments, message):
    result = show(*arguments)
    assert result.exit_code == 2 and message in result.stderr and not result.stdout
