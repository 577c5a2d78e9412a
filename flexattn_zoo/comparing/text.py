"""A text file, and the windows of tokens that every variant is scored on."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

CONTEXT = 2048  # unless the model or the text is shorter
LEAST_CONTEXT = 16


def read_text(path: Path) -> str:
    """Without a byte order mark, and with any system's line ends as \\n."""
    advice = "if it is text in another encoding, such as UTF-16, save it as UTF-8"
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read the text {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        found = f"line {line} has the byte {error.object[error.start]:#04x}"
        raise ValueError(f"{path} is not UTF-8 text: {found}; {advice}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it has NUL bytes; {advice}")
    if not text.strip():
        raise ValueError(f"the text {path} is empty")
    return text


class Windows(NamedTuple):
    """They are whole, so that all have one shape; the text's remainder is left out."""

    tokens: list[int]
    start: list[int]  # what the tokenizer puts before any text, and so before each window
    context: int
    stride: int
    number: int

    def window(self, n: int) -> list[int]:
        first = n * self.stride
        return self.start + self.tokens[first : first + self.context - len(self.start)]

    def scored(self, n: int) -> int:
        """How many of its last tokens count: those that are new, and have one before them."""
        return min(self.stride if n else self.context, self.context - max(len(self.start), 1))


def cut(
    tokens: list[int],
    start: list[int],
    longest: int | None,
    context: int | None,
    stride: int | None,
    most: int | None,
) -> Windows:
    """`longest` is the model's limit, and `most` a limit on the number of windows."""
    available = len(start) + len(tokens)
    if context and longest and context > longest:
        raise ValueError(
            f"--context {context} is beyond the model's {longest:,} positions; give at most that, "
            "or a model whose config has a larger max_position_embeddings"
        )
    if available < (context or LEAST_CONTEXT):
        raise ValueError(
            f"the text is too short: it has {len(tokens):,} tokens, and one window takes "
            f"{context or f'at least {LEAST_CONTEXT}'}; give a longer text"
            + " or a smaller --context"
            * (available >= LEAST_CONTEXT)
        )
    context = context or min(CONTEXT, longest or CONTEXT, available)
    if stride and stride > context:
        raise ValueError(f"--stride {stride} would skip tokens between windows of {context}")
    stride = min(stride or context, context - len(start))
    number = (available - context) // stride + 1
    return Windows(tokens, start, context, stride, min(number, most or number))
