"""Text files as rows of packed documents. A token is a byte, so there is nothing to download."""

import hashlib
import itertools
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

VOCABULARY = 256
END_OF_DOCUMENT = 0  # the NUL byte, which no text holds
MAX_BYTES = 256 * 2**20
HELD_OUT = 20  # one part in so many


class Row(NamedTuple):
    tokens: Tensor  # [1, length]
    labels: Tensor
    cu_seqlens: Tensor


def read_texts(folder: Path | None) -> list[bytes]:
    """The text files under `folder`, or else the modules of Python's standard library."""
    if folder is None:
        paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    else:
        found = (path for path in folder.rglob("*") if path.is_file())
        paths = sorted(path for path in found if not _is_hidden(path.relative_to(folder)))
    if sum(path.stat().st_size for path in paths) > MAX_BYTES:
        raise ValueError(f"{folder} holds over {MAX_BYTES >> 20} MB; point --data at a part of it")
    texts = [text for path in paths if (text := path.read_bytes()) and b"\0" not in text]
    if not texts:
        raise ValueError(
            f"{folder} holds no text files (empty, binary and UTF-16 ones are skipped)"
        )
    return texts


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def split(texts: list[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Texts to train on, and the held-out end of each, which no seed changes."""
    cuts = [len(text) - len(text) // HELD_OUT for text in texts]
    held_out = [text[cut:] for text, cut in zip(texts, cuts, strict=True) if cut < len(text)]
    if not held_out:
        raise ValueError(f"no text has {HELD_OUT} bytes, so none can be held out; give more --data")
    return [text[:cut] for text, cut in zip(texts, cuts, strict=True)], held_out


def fingerprint(texts: list[bytes]) -> str:
    return hashlib.sha256(b"\0".join(texts)).hexdigest()


def packed_rows(texts: list[bytes], length: int, seed: int) -> Iterator[Row]:
    """Endless full rows. The same seed gives the same rows on every rank."""
    documents = _documents(texts, median=max(length // 4, 1), rng=random.Random(seed))
    while True:
        tokens, labels, bounds = bytearray(), bytearray(), [0]
        while len(tokens) < length:
            document = next(documents)
            tokens += document
            labels += document[1:] + bytes([END_OF_DOCUMENT])
            bounds.append(min(len(tokens), length))
        as_row = (torch.frombuffer(x, dtype=torch.uint8)[None, :length] for x in (tokens, labels))
        yield Row(next(as_row).long(), next(as_row).long(), torch.tensor(bounds))


def _documents(texts: list[bytes], median: int, rng: random.Random) -> Iterator[bytes]:
    """Long files are cut, at line ends, into documents of log-normal length."""
    documents = []
    for text in texts:
        start = 0
        while start < len(text):
            end = text.find(b"\n", start + int(median * rng.lognormvariate(0, 0.8))) + 1 or len(
                text
            )
            documents.append(text[start:end])
            start = end
    for _ in itertools.count():
        rng.shuffle(documents)
        yield from documents
