"""Where the tables are, and what they suggest for a call: the user's table, then the shipped one, then the default."""

import os
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from triton_qsa.backends import BACKENDS, TRITON
from triton_qsa.core.config import KernelConfig
from triton_qsa.core.files import lock
from triton_qsa.core.log import logger
from triton_qsa.core.machine import SOCS_950, Stack
from triton_qsa.core.op import Bucket, Shape
from triton_qsa.core.sizes import BLOCK_SIZE, SORT_SIZES
from triton_qsa.dispatch.table import FORMAT, Candidate, Entry, Table, TableError, merged, read, write

VARIABLE = "TRITON_QSA_TABLES"
DEFAULT = "built-in default"
SHIPPED = Path(__file__).parent / "tables"

# These SoCs get the shipped table of one with as many cores, and where we can, the same clock.
SIBLINGS = {
    "Ascend910_9363": "Ascend910_9362",
    "Ascend910_9372": "Ascend910_9362",
    "Ascend910_9381": "Ascend910_9382",
    "Ascend910_9391": "Ascend910_9392",
    "Ascend910B1": "Ascend910_9392",
    "Ascend910B2": "Ascend910_9382",
    "Ascend910B2C": "Ascend910_9382",
    "Ascend910B3": "Ascend910B4",
    "Ascend910B4-1": "Ascend910B4",
}


class Suggestion(NamedTuple):
    candidate: Candidate
    source: str
    us: float | None = None
    faster_peers: tuple[str, ...] = ()
    row_path: bool = False  # Whether it earned its place on the row path alone.

    @property
    def backend(self) -> str:
        return self.candidate if isinstance(self.candidate, str) else TRITON


def user_folder() -> Path:
    """It may not exist yet. Raises an OSError, with the remedy, if this user has none or can't enter it."""
    try:
        folder = Path(os.environ.get(VARIABLE, "").strip() or user_cache_path("triton_qsa")).expanduser()
        with suppress(FileNotFoundError):
            os.stat(f"{folder}/.")
    except (OSError, RuntimeError) as error:  # The second is for a user with no home.
        raise unusable(error) from None
    return folder


def unusable(error: Exception) -> OSError:
    return OSError(f"the tables folder can't be used ({error}). Set {VARIABLE} to a folder that this user can write to")


def usable_folder() -> tuple[Path, None] | tuple[None, str]:
    """The user's folder, or else why there is none. The ops run without it."""
    try:
        return user_folder(), None
    except OSError as error:
        return None, str(error)


def slug(text: str) -> str:
    return re.sub(r"[^\w.]+", "_", text)


def stem(stack: Stack) -> str:
    cann = "" if stack.cann is None else f"-cann{slug(stack.cann)}"
    return f"{slug(stack.device)}{cann}-triton{slug(stack.triton)}"


def user_path(stack: Stack, folder: Path) -> Path:
    return folder / f"{stem(stack)}.json"


def shipped_path(stack: Stack) -> Path:
    """It may not exist."""
    if stack.device_type != "npu":
        return SHIPPED / ("H100.json" if "H100" in stack.device else f"{slug(stack.device)}.json")
    line = ".".join(stack.triton.split(".")[:2])
    soc = "Ascend950" if stack.device.startswith(SOCS_950) else SIBLINGS.get(stack.device, stack.device)
    return SHIPPED / f"{slug(soc)}-triton{line}.json"


def read_user_table(stack: Stack, folder: Path) -> Table | None:
    """None if there is none. Raises TableError unless it is whole, and for this very stack."""
    path = user_path(stack, folder)
    if not os.path.lexists(path):
        return None
    table = read(path)
    if table.stack != stack:
        raise TableError(f"{path} was made for {table.stack}, and this is {stack}")
    return table


def store(stack: Stack, folder: Path, entries: Iterable[Entry]) -> None:
    """Adds to the user's table, which another run may be adding to. One that can't be read is left as it is."""
    path = user_path(stack, folder)
    with lock(path):
        table = read_user_table(stack, folder) or Table(format=FORMAT, **stack._asdict(), entries=())
        write(path, merged(table, entries))


def other_stacks_paths(stack: Stack, folder: Path) -> list[Path]:
    """The same device's tables for other versions."""
    return sorted(set(folder.glob(f"{slug(stack.device)}-*.json")) - {user_path(stack, folder)})


@cache
def absence(stack: Stack, folder: Path) -> str | None:
    """What to tell a user who seems to expect a table that isn't there."""
    others = [path.name for path in other_stacks_paths(stack, folder)]
    expected = others or (VARIABLE in os.environ and stack.device_type != "cpu")
    if not expected or os.path.lexists(user_path(stack, folder)):
        return None
    ignored = f", and tables for other versions aren't used ({', '.join(others)})" if others else ""
    return f"There is no {user_path(stack, folder)}{ignored}. `triton-qsa tune` makes it."


def _user_table_or_warning(stack: Stack, folder: Path) -> Table | None:
    try:
        return read_user_table(stack, folder)
    except TableError as error:
        logger.warning("%s. The shipped configurations serve instead.", error)
        return None


@cache
def shipped_table(stack: Stack) -> Table | None:
    return read(shipped_path(stack)) if shipped_path(stack).exists() else None


@cache
def _tables(stack: Stack, folder: Path | None) -> tuple[tuple[str, Table], ...]:
    found = [(f"shipped table {shipped_path(stack).name}", shipped_table(stack))]
    if folder:
        found.insert(0, (f"user's table {user_path(stack, folder)}", _user_table_or_warning(stack, folder)))
    return tuple((name, table) for name, table in found if table)


def table_names(stack: Stack, folder: Path | None) -> list[str]:
    return [name for name, _ in _tables(stack, folder)]


def suggestions(bucket: Bucket, stack: Stack, folder: Path | None) -> Iterator[Suggestion]:
    """Best first. With no folder, the user's table is left out. A process reads each table once."""
    faster: dict[str, None] = {}  # A peer that beats one suggestion is taken to beat those after it.
    for name, table in _tables(stack, folder):
        if entry := table.nearest(bucket):
            source = f"{name}, {entry.basis} at {entry.rows} rows"
            for result in entry.ranking:
                faster |= {peer.backend: None for peer in entry.peers if peer.us and peer.us < (result.us or 0)}
                # Only a measured entry has timed the row path beside the rivals.
                row_path = entry.basis == "measured" and bool(
                    result.config and (not result.config.queries or entry.width > SORT_SIZES[-1] * BLOCK_SIZE)
                )
                yield Suggestion(result.candidate, source, result.us, tuple(faster), row_path)
    for name in BACKENDS:
        candidate = bucket.shape.default_config(stack.device_type) if name == TRITON else name
        yield Suggestion(candidate, DEFAULT, None, tuple(faster))


def distinct_buckets(shape: Shape, stack: Stack, folder: Path | None) -> list[Bucket]:
    """One for each width and each list of suggestions. They stand for all the buckets of the shape."""
    found: dict[Hashable, Bucket] = {}
    for bucket in shape.buckets():
        entries = (table.nearest(bucket) for _, table in _tables(stack, folder))
        found.setdefault((bucket.width, *map(id, entries)), bucket)
    return list(found.values())


def batch_invariant_suggestions(shape: Shape, stack: Stack) -> list[Suggestion]:
    """No table has a say, as its choice would depend on the size of the batch."""
    candidates = (shape.invariant_config(stack.device_type) if name == TRITON else name for name in BACKENDS)
    return [Suggestion(candidate, "batch-invariant default") for candidate in candidates if candidate]


def first_config(bucket: Bucket, stack: Stack) -> KernelConfig:
    return next(s.candidate for s in suggestions(bucket, stack, None) if isinstance(s.candidate, KernelConfig))
