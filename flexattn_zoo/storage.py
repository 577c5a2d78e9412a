"""Files that outlive a process: where the cache is, and how they are written."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flexattn_zoo"


def write(path: Path, text: str) -> None:
    """Whole or not at all, so that an interrupt leaves the last good file."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_text(text, encoding="utf-8")  # a link, a pipe or a device must stay one
        return
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
