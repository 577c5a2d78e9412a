"""What `fz.check` found."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from flexattn_zoo import display
from flexattn_zoo.display import describe as describe

WIDTH = 100
Status = Literal["pass", "note", "skip", "FAIL"]


class Finding(NamedTuple):
    topic: str
    status: Status
    message: str


def guarded(topic: str, examine: Callable[..., Finding], *arguments: Any) -> Finding:
    try:
        return examine(*arguments)
    except Exception as error:
        return Finding(topic, "FAIL", describe(error))


@dataclass(frozen=True, repr=False)
class Report:
    """`report.ok` is False if anything failed; `report["future"]` is one finding."""

    variant: str
    setting: str
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.status != "FAIL" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, topic: str) -> Finding:
        for finding in self.findings:
            if finding.topic == topic:
                return finding
        raise KeyError(f"the report has no {topic!r}, only {[f.topic for f in self.findings]}")

    def __repr__(self) -> str:
        width = max(len(finding.topic) for finding in self.findings)
        lines = [self.variant, self.setting, ""]
        for topic, status, message in self.findings:
            head = f"  {status}  {topic:{width}}  "
            first, *quoted = message.splitlines()  # an error may go on to quote the user's code
            rows = [*textwrap.wrap(first, WIDTH - len(head), break_on_hyphens=False), *quoted]
            lines += [(" " * len(head) if n else head) + row for n, row in enumerate(rows)]
        return "\n".join([*lines, "", self._verdict()])

    def _repr_html_(self) -> str:
        styles = {"FAIL": display.BAD, "note": display.NOTABLE}
        rows = [
            display.row([status, topic, message], styles.get(status, ""))
            for topic, status, message in self.findings
        ]
        return display.page(
            self.variant,
            display.paragraph(self.setting),
            display.table(["result", "topic", "finding"], rows),
            display.table(
                [], [display.row([self._verdict()], display.GOOD if self else display.BAD)]
            ),
        )

    def _verdict(self) -> str:
        failed, notes = (
            [f.topic for f in self.findings if f.status == s] for s in ("FAIL", "note")
        )
        if failed:
            return f"FAILED: {', '.join(failed)}"
        return f"OK, with notes on {', '.join(notes)}" if notes else "OK"
