"""Writing files that several processes share, and in a folder that its group may write to, several users."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from filelock import FileLock


def _is_shared(folder: Path) -> bool:
    """A folder that everyone may write to, such as /tmp, says nothing of who is trusted."""
    return folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP


def _share(new: Path) -> None:
    """Gives the group of a shared folder the owner's rights to something new in it, whatever the umask is."""
    if _is_shared(new.parent):
        with suppress(PermissionError):  # This user is not in that group, or the file system has no owners.
            os.chown(new, -1, new.parent.stat().st_gid)
            mode = stat.S_IMODE(new.stat().st_mode)
            new.chmod(mode | (mode & stat.S_IRWXU) >> 3)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        with suppress(FileExistsError):
            folder.mkdir(0o775)
            _share(folder)


def create(path: Path) -> None:
    """Makes an empty file, and its folder, unless it exists."""
    _make_folder(path.parent)
    with suppress(FileExistsError):
        path.touch(0o664, exist_ok=False)
        _share(path)


def lock(path: Path) -> FileLock:
    lock_file = path.with_name(f".{path.name}.lock")
    create(lock_file)
    return FileLock(lock_file, mode=0o664 if _is_shared(path.parent) else 0o644)


def replace_file(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, whenever the writer dies. Writers must hold the `lock`."""
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)  # A writer that died may have left one that is not ours to write to.
    create(draft)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
