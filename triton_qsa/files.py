"""Writing files that several processes share."""

import os
from pathlib import Path

from filelock import FileLock


def lock(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


def replace_file(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, whenever the writer dies. Writers must hold the `lock`."""
    draft = path.with_name(f".{path.name}.new")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
