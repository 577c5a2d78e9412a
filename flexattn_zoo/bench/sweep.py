"""Run a suite, group by group, and hand over the results after each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import torch

import flexattn_zoo as fz
from flexattn_zoo.bench import (
    attention,
    host,
    layouts,
    machine,
    masks,
    planner,
    tasks,
    team,
    training,
)
from flexattn_zoo.bench.case import Case, Row, one_of
from flexattn_zoo.bench.outcome import Say
from flexattn_zoo.bench.results import Results
from flexattn_zoo.bench.suite import Suite
from flexattn_zoo.bench.workload import Batch, Workload

_KINDS = {
    "attention": attention,
    "planner": planner,
    "layouts": layouts,
    "host": host,
    "tasks": tasks,
}


class Sweep:
    """Making one checks everything that can be checked without measuring."""

    def __init__(self, suite: Suite, only: Collection[str] = ()) -> None:
        self.suite, processes = suite, team.launched_processes()
        if suite.processes not in (None, processes):
            raise ValueError(
                f"the suite {suite.name} is for {suite.processes} processes, not {processes}: run "
                f"`torchrun --nproc-per-node {suite.processes} -m flexattn_zoo bench ...`"
            )
        if processes > 1 and suite.kind != "attention":
            raise ValueError(f"the {suite.kind} benchmark runs in one process, without torchrun")
        self.device = team.choose_device(suite.device)
        everything = [_parsed(c) for group in suite.groups(self.device, processes) for c in group]
        self.planned: list[Row] = [c.row(name) for c in everything for name in c.contenders]
        self.groups = [[*map(_parsed, g)] for g in suite.groups(self.device, processes, only)]
        _refuse_unread_data(everything)
        for target in suite.targets:
            target.require_rows(self.planned)
        for group in self.groups:
            for case in group:
                _validate(case)
        self.results = Results(suite.name, suite.kind, {})

    def run(
        self, say: Say = lambda text: None, after_group: Callable[[], None] = lambda: None
    ) -> Results:
        """If it is interrupted, `self.results` holds the rows that were finished."""
        with _threads(self.suite.threads), team.assemble(self.device) as members:
            self.results.environment = machine.environment(members.device, members.size)
            for group in self.groups:
                kind = training if group[0].passes == "step" else _KINDS[self.suite.kind]
                for row in kind.measure(group, members, say):
                    self.results.add(row)
                self.results.complete = group is self.groups[-1]
                after_group()
        return self.results


def _parsed(case: Case) -> Case:
    if case.kind == "tasks":
        return case
    if case.kind == "planner" and "(" not in case.variant:
        return replace(case, packed=case.variant in masks.PACKED)
    return replace(case, packed=fz.parse(case.variant).reads_documents)


def _validate(case: Case) -> None:
    """Raise what would be wrong for every contender, before any time is spent."""
    if case.kind == "layouts" and case.ranks < 2:
        raise ValueError(f"a layout needs at least 2 ranks, got {case.ranks}")
    if case.kind == "planner" and "(" not in case.variant:
        one_of("mask", case.variant, masks.MASKS)
        return
    if case.kind == "tasks":
        one_of("task", case.variant, tasks.TASKS)
        return
    batch = Batch(Workload(case, torch.device("cpu")))
    _ = batch.program if case.kind == "attention" else batch.plan()


def _refuse_unread_data(cases: Sequence[Case]) -> None:
    expressions = {case.variant for case in cases if "(" in case.variant}
    read = {name for text in expressions for name in fz.parse(text).data_names()}
    for case in cases:
        for name in sorted({*case.data, *case.learned} - (read - {"document_ids"})):
            hint = "; boundaries come from --documents" if name == "document_ids" else ""
            raise ValueError(f"no variant takes the data {name!r}{hint}")


@contextlib.contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
