"""`flexattn-zoo bench tune`: find and store the flex backend's fastest kernel settings."""

from typing import TYPE_CHECKING

import typer

from flexattn_zoo.bench import report
from flexattn_zoo.cli import inputs, output, sweeps
from flexattn_zoo.cli.common import Imports, console

if TYPE_CHECKING:
    from flexattn_zoo.bench.sweep import Sweep
    from flexattn_zoo.bench.tuning import Candidate, Outcome


def tune(
    variants: sweeps.Variants = None,
    suite_name: sweeps.SuiteName = None,
    only: sweeps.Only = None,
    imports: Imports = None,
    tokens: sweeps.Tokens = None,
    batch: sweeps.Batch = None,
    shape: sweeps.Shape = None,
    dtype: sweeps.Dtype = None,
    passes: sweeps.Passes = None,
    documents: inputs.Documents = None,
    data: sweeps.Data = None,
    learned: sweeps.Learned = None,
    repeats: sweeps.Repeats = None,
) -> None:
    """Try kernel settings for the flex backend on this GPU, and store those that are faster.

    Later processes use them without being asked. The exit code is 1 if a pass could not be tuned.

    \b
    flexattn-zoo bench tune 'sliding_window(1024)' --tokens 16384 --shape 32/8x128
    """
    sizes = {"tokens": tokens, "batch": batch, "shape": shape, "dtype": dtype, "passes": passes}
    given = {"variants": variants, "documents": documents, "data": data, "learned": learned}
    chosen = sweeps.load(suite_name, **sizes, **given, repeats=repeats, contenders=["flex"])
    if not _tune_and_report(sweeps.prepare(chosen, only, imports, documents)):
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
