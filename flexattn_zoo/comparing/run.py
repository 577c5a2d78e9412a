"""Measure each variant beside the model's own attention."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from flexattn_zoo.bench import machine
from flexattn_zoo.bench.case import Row
from flexattn_zoo.bench.outcome import recorded
from flexattn_zoo.bench.team import Team
from flexattn_zoo.bench.timing import Clock
from flexattn_zoo.comparing import entrants, measures
from flexattn_zoo.comparing.entrants import BASELINE, Entrant
from flexattn_zoo.comparing.pretrained import Pretrained
from flexattn_zoo.comparing.results import Comparison
from flexattn_zoo.comparing.text import cut
from flexattn_zoo.config import Config

DECODED = 32
_WITHOUT = "the model was saved with a variant, and this row runs without it"


@dataclass(frozen=True)
class Options:
    context: int | None
    stride: int | None
    windows: int | None
    decode: int | None
    batch: int
    repeats: int
    dtype: torch.dtype
    device: torch.device


@contextlib.contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if name == BASELINE or name in str(error):
            raise
        raise ValueError(f"{name}: {error}") from error


class Run:
    """Making one refuses all the bad input that can be found without running the model."""

    def __init__(
        self, configs: Mapping[str, Config], source: Pretrained, file: Path, text: str, how: Options
    ) -> None:
        self.how = how
        self.windows = cut(
            *source.tokens(text), source.longest, how.context, how.stride, how.windows
        )
        context = self.windows.context
        self.decoded = how.decode or min(DECODED, context // 2)
        if self.decoded >= context:
            raise ValueError(f"--decode {how.decode} leaves no prompt in a context of {context}")
        notes: dict[str, list[str]] = {BASELINE: [_WITHOUT] * source.has_variant}
        vetted, heads = {}, source.config.num_attention_heads
        for name, config in configs.items():
            with _blamed(name):
                vetted[name], notes[name] = entrants.vet(config, context, heads)

        self.model = source.model(how.dtype, how.device)
        own = self.model.config.get_text_config()._attn_implementation
        self.entrants = [Entrant(BASELINE, own), *(Entrant(*item) for item in vetted.items())]
        self.rows: list[Row] = []
        for entrant in self.entrants:
            with _blamed(entrant.name):
                untrained = entrant.untrained(self.model, source.folder)
            if untrained:
                notes[entrant.name].append(f"{', '.join(untrained)} untrained, at initial values")
            variants = [str(variant) for variant in getattr(entrant.config, "variants", ())]
            row = {"name": entrant.name, "variants": variants, "status": "ok"}
            self.rows.append(row | {"untrained": untrained, "notes": notes[entrant.name]})
        settings = {
            "model": source.name,
            "baseline": own,
            "dtype": str(how.dtype).removeprefix("torch."),
            "text": file.name,
            "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
            "text_tokens": len(self.windows.tokens),
            "context": context,
            "stride": self.windows.stride,
            "windows": self.windows.number,
            "scored_tokens": sum(map(self.windows.scored, range(self.windows.number))),
            "batch": how.batch,
            "decoded_tokens": self.decoded,
        }
        self.results = Comparison(settings, machine.environment(how.device, 1, "transformers"))
        self.steps = len(self.entrants) * (1 + self.windows.number + how.repeats)

    @torch.no_grad()
    def measure(self, begin: Callable[[str], None], keep: Callable[[str], None]) -> None:
        """Calls `begin` before each of `steps`, and `keep` whenever `results` has grown."""
        pairs = list(zip(self.entrants, self.rows, strict=True))
        for entrant, row in pairs:  # all first, since the model may yet refuse the last one
            begin(f"{entrant.name}: warming up")
            with _blamed(entrant.name):
                try:
                    row["cache_bytes"] = self._generate(entrant).cache_bytes
                except ValueError:
                    raise
                except Exception:  # such as running out of memory, which the others may not
                    with recorded(row):
                        raise
        for entrant, row in pairs:
            if row["status"] == "ok":
                with recorded(row):
                    row |= self._score(entrant, begin)
            self.results.rows.append(row)
            found = f"perplexity {row['perplexity']:.3f}" if "loss" in row else row["reason"]
            keep(f"{entrant.name}: {found}")
        self._time([pair for pair in pairs if pair[1]["status"] == "ok"], begin, keep)
        self.results.complete = True

    def _ids(self, window: int) -> torch.Tensor:
        return torch.tensor([self.windows.window(window)], device=self.how.device)

    def _generate(self, entrant: Entrant) -> measures.Generation:
        entrant.enter(self.model)
        ids, cache = self._ids(0).repeat(self.how.batch, 1), entrant.new_cache(self.model)
        return measures.generation(self.model, ids, self.decoded, cache)

    def _score(self, entrant: Entrant, begin: Callable[[str], None]) -> Row:
        entrant.enter(self.model)
        total = 0.0
        for n in range(self.windows.number):
            begin(f"{entrant.name}: window {n + 1} of {self.windows.number}")
            total += measures.summed_loss(self.model, self._ids(n), self.windows.scored(n)).item()
            if not math.isfinite(total):
                raise FloatingPointError(f"the loss of window {n + 1} is {total}")
        loss = total / self.results.settings["scored_tokens"]
        return {"loss": loss, "perplexity": math.exp(loss)}

    def _time(
        self,
        pairs: list[tuple[Entrant, Row]],
        begin: Callable[[str], None],
        keep: Callable[[str], None],
    ) -> None:
        """Only whole rounds count, so every row has had the same turns."""
        taken: list[tuple[Row, measures.Generation]] = []

        def turn(pair: tuple[Entrant, Row], repeat: int) -> None:
            said = f"timing, round {repeat + 1} of {self.how.repeats}"
            begin(f"{pair[0].name}: {said}")
            taken.append((pair[1], self._generate(pair[0])))
            if len(taken) == len(pairs):
                for row, speeds in taken:
                    row.setdefault("prefill_tokens_per_second", []).append(speeds.prefill)
                    row.setdefault("decode_tokens_per_second", []).append(speeds.decode)
                taken.clear()
                keep(said.capitalize())

        Clock(Team(self.how.device)).take_turns(pairs, self.how.repeats, turn, warm_up=False)
