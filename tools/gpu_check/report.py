"""The short text that a user can send us."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from flexattn_zoo.bench.case import Row
from flexattn_zoo.bench.targets import Target
from tools.gpu_check.parts import FAULTS, Part, groups

MOST_FAILURES = 20
_UNSHOWN = ("device", "threads", "processes")


class Measured(NamedTuple):
    targets: Sequence[Target]
    rows: list[Row]
    planned: list[Row]


def text(summary: Mapping[str, Any], parts: Mapping[str, Part], suites: Sequence[Measured]) -> str:
    done = {name: summary["parts"][name] for name in parts if name in summary["parts"]}
    rows = [row for one in suites for row in one.rows]
    about = (f"{key} {x}" for key, x in summary["environment"].items() if key not in _UNSHOWN)
    kernels = ((parts[n].subject, x) for n, x in done.items() if parts[n].kind == "backends")
    failures = list(_failures(done, rows))
    if (more := len(failures) - MOST_FAILURES) > 0:
        failures[MOST_FAILURES:] = [f"and {more} more, in the JSON files"]
    sections = {
        "Machine": [", ".join(about)],
        "Kernels, with gradients, against float64": [_kernel(*pair) for pair in kernels],
        "Targets": [line for one in suites if one.rows for line in _targets(one)],
        "Race, in ms": _times(done.get("race", {})),
        "Learned selection, forward and backward, in ms": _times(done.get("backend-lists", {})),
        "Failures": failures or ["none in what ran"],
        "Parts": list(_coverage(done, parts, rows)),
    }
    lines = ["flexattn-zoo GPU check"]
    for title, items in sections.items():
        wrapped = (
            textwrap.fill(f"  {item}", 100, subsequent_indent="    ", break_on_hyphens=False)
            for item in items
        )
        lines += ["", title, *wrapped] if items else []
    return "\n".join(lines) + "\n"


def _times(part: Mapping[str, Any]) -> list[str]:
    return [f"{row['case']} {row['ms']}" for row in part.get("rows", ()) if "ms" in row]


def _kernel(name: str, part: Mapping[str, Any]) -> str:
    rows = part.get("rows", ())
    trials, ran = {row.get("trial") for row in rows}, [r for r in rows if r["status"] != "skipped"]
    if part["status"] == "skipped":
        return f"{name}: not run: {rows[0]['reason']}"
    trial = "trial FAILED" if "failed" in trials else "trial passed"
    right = f"{sum(row['status'] == 'ok' for row in ran)} of {len(ran)} cases right"
    said = [trial if any(trials) else "no trial", right] * bool(ran)
    return f"{name}: {', '.join(said + [part['status']] * (part['status'] != 'passed'))}"


def _targets(one: Measured) -> Iterator[str]:
    for target in one.targets:
        verdicts = target.verdicts(one.rows, one.planned)
        words = {True: "", False: " MISSED", None: ""}
        figures = [
            f"{v.goal.removeprefix(target.goal)[2:]} {v.measured}{words[v.met]}".strip()
            for v in verdicts
        ]
        count, wanted = (len(target.selected(rows)) for rows in (one.rows, one.planned))
        if target.combine == "each" and 0 < count < wanted:
            figures += [f"({count} of {wanted} cases ran)"]
            if count == 1:
                figures[0] = f"{target.selected(one.rows)[0]['case']} {figures[0]}"
        elif not verdicts[0].measured[0].isdigit() and (partial := target.so_far(one.rows)):
            figures += [f"({partial[0]:.3g} over the {partial[1]} of {wanted} cases that have one)"]
        yield f"{target.goal} ({verdicts[0].bound}): {'; '.join(figures)}"
        if target.combine == "min":
            each = replace(target, goal="", combine="each").verdicts(one.rows)
            if missed := [f"{v.goal[2:]} {v.measured}" for v in each if v.met is False]:
                yield f"Below {verdicts[0].bound.split()[-1]}: {', '.join(missed)}"
    taken = (r for r in one.rows if r["contender"] == "auto" and "backend" in r)
    cases = dict[str, list[str]]()
    for row in taken:
        cases.setdefault(row["backend"], []).append(row["case"])
    for backend, names in cases.items():
        where = ", ".join(names) if len(names) < 9 else f"{len(names)} cases"
        yield f"auto took {backend} on {where}"


def _failures(done: Mapping[str, Any], rows: Sequence[Row]) -> Iterator[str]:
    for name, part in done.items():
        faults = [
            f"{row['case']}: {row['status']}: {row.get('reason', '')}"
            for row in part.get("rows", ())
            if row["status"] in FAULTS
        ]
        tests = part.get("tests", {}).items()
        faults += [f"{n.rpartition('::')[2]}: {x}" for n, x in tests if x.startswith(("f", "e"))]
        if part["status"] == "failed" and "reason" in part and not faults:
            faults = [part["reason"]]
        if faults:
            more = f" (and {len(faults) - 1} more)" * (len(faults) > 1)
            yield f"{name}: {' '.join(faults[0].split())}{more}"
    for row in rows:
        if row["status"] in FAULTS:
            yield f"{row['case']}, {row['contender']}: {row['status']}: {row['reason']}"


def _coverage(
    done: Mapping[str, Any], parts: Mapping[str, Part], rows: Sequence[Row]
) -> Iterator[str]:
    def having(status: str) -> list[str]:
        return [name for name, part in done.items() if part["status"] == status]

    tests = [x.partition(":")[0] for part in done.values() for x in part.get("tests", {}).values()]
    counts = ", ".join(f"{len(having(word))} {word}" for word in ("passed", "failed", "skipped"))
    yield counts + f"; {tests.count('passed')} of {len(tests)} tests passed" * bool(tests)
    for status, words in (("timed out", "CUT OFF"), ("not started", "NOT STARTED")):
        if names := having(status):
            yield f"{words}: {' '.join(names)}"
    # A ratio against the best peer means less if one had no room.
    if short := [r for r in rows if r.get("reason", "").startswith("out of memory")]:
        yield "Out of memory: " + ", ".join(f"{r['contender']} on {r['case']}" for r in short)
    for name, members in groups(parts).items():
        if name.isdecimal() and (left := set(members) - done.keys()):
            yield f"Not asked for: {len(left)} of the {len(members)} parts of round {name}"
