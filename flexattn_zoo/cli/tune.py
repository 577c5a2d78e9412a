"""`flexattn-zoo bench tune`: find and store the flex backend's fastest kernel settings."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from flexattn_zoo.bench import report, suite
from flexattn_zoo.bench.case import listed_lengths
from flexattn_zoo.cli import inputs, output
from flexattn_zoo.cli.common import Imports, console, import_files

if TYPE_CHECKING:
    from flexattn_zoo.bench.sweep import Sweep
    from flexattn_zoo.bench.tuning import Candidate, Outcome

Texts = list[str] | None


def _option(metavar: str, text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text, show_default=False)


def tune(
    variants: Annotated[
        Texts,
        typer.Argument(
            metavar="VARIANT", help="Expressions, config files or shipped configs' names."
        ),
    ] = None,
    suite_name: Annotated[str | None, _option("NAME", "Tune a suite's cases.", "--suite")] = None,
    only: Annotated[Texts, _option("CASE", "Just this case of the suite.")] = None,
    imports: Imports = None,
    tokens: Annotated[Texts, _option("N", "As in `bench run`.", "--tokens", "-n")] = None,
    batch: Annotated[Texts, _option("N", "Rows in a batch. [default: 1]")] = None,
    shape: Annotated[Texts, _option("H[/KV]xD[/DV]", "One rank's heads. [default: 8x64]")] = None,
    dtype: Annotated[Texts, _option("NAME", "[default: bfloat16]")] = None,
    passes: Annotated[Texts, _option("NAME", "train (the default) or forward.")] = None,
    documents: inputs.Documents = None,
    data: Annotated[Texts, _option("DATA", "As in `bench run`.", "--data")] = None,
    learned: Annotated[Texts, _option("NAME", "Data that needs gradients.")] = None,
    repeats: Annotated[int | None, _option("N", "[default: 20]")] = None,
) -> None:
    """Try kernel settings for the flex backend on this GPU, and store those that are faster.

    Later processes use them without being asked. The exit code is 1 if a pass could not be tuned.

    \b
    flexattn-zoo bench tune 'sliding_window(1024)' --tokens 16384 --shape 32/8x128
    """
    from flexattn_zoo.bench.sweep import Sweep
    from flexattn_zoo.cli.bench import _data, _integers, _split

    if not (suite_name or variants):
        raise ValueError("give a variant, such as 'causal()', or --suite NAME")
    settings: dict[str, Any] = {
        **{"variants": variants, "contenders": ["flex"], "repeats": repeats},
        **{"tokens": _integers("--tokens", tokens), "batch": _integers("--batch", batch)},
        **{"shape": _split(shape), "dtype": _split(dtype), "passes": _split(passes)},
        **{"documents": documents, "data": _data(data), "learned": _split(learned)},
    }
    if documents and not (tokens or suite_name) and (lengths := listed_lengths(documents)):
        settings["tokens"] = sum(lengths)
    chosen = suite.load(suite_name) if suite_name else suite.Suite("", ({},))
    import_files([*chosen.imports, *(imports or ())])
    given = {key: value for key, value in settings.items() if value not in (None, [])}
    sweep = Sweep(chosen.with_settings(given), only or ())
    if documents and not any("documents" in row for row in sweep.planned):
        raise ValueError("--documents has no effect: wrap a variant in documents(...)")
    if not _tune_and_report(sweep):
        raise typer.Exit(1)


def _tune_and_report(sweep: "Sweep") -> bool:
    from flexattn_zoo.backends.flex import tuned
    from flexattn_zoo.bench import team, tuning

    cases, all_tuned = [case for group in sweep.groups for case in group], True
    tuning.check_ready(cases, sweep.device)
    with team.assemble(sweep.device) as alone:
        for case in cases:
            title = f"{case.name}, {case.tokens:,} tokens, {case.shape}, {case.dtype}"
            for outcome in tuning.tune(case, alone, console(stderr=True).print):
                console().print(f"{title}: {outcome.name}", style="bold")
                lines = [*map(_line, outcome.candidates)]
                output.print_sheet(report.Sheet(["settings", "ms", ""], lines, [_verdict(outcome)]))
                all_tuned &= outcome.winner is not None
    console().print(f"The tuning file is {tuned.path()}")
    return all_tuned


def _line(candidate: "Candidate") -> list[str]:
    row = candidate.row
    if not candidate.is_ok:
        return [str(candidate), "", f"{row['status']}: {row['reason']}"]
    if "pass_ms" not in row:
        return [str(candidate), "", "not timed"]
    spread = row["pass_spread_ms"] / candidate.ms / 2
    return [str(candidate), f"{report.number(candidate.ms)} ±{spread:.0%}", ""]


def _verdict(outcome: "Outcome") -> str:
    default, winner = outcome.candidates[0], outcome.winner
    if winner is None:
        return "Not tuned; the default's row says why."
    if winner is default:
        return "The default stays: nothing beat it beyond the spreads."
    return f"Stored {winner}: {default.ms / winner.ms:.2f}x the default's speed."
