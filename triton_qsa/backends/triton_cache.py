"""The folder for compiled kernels, without which Triton can neither compile nor start its driver."""

import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_qsa.core.log import logger

VARIABLE = "TRITON_CACHE_DIR"


def _problem() -> str | None:
    named = os.environ.get(VARIABLE, "").strip()
    try:
        folder = Path(named) if named else Path(os.environ.get("TRITON_HOME", "~"), ".triton", "cache").expanduser()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # The second is for a user with no home.
        return str(error)
    needed = os.X_OK if named else os.X_OK | os.W_OK  # One that is named may be read-only, and hold every kernel.
    return None if os.access(folder, needed) else f"this user can't write to {folder}"


@cache  # It also keeps the temporary folder until the process ends.
def ensure() -> TemporaryDirectory[str] | None:
    """Gives Triton a private temporary folder if it can't use its own."""
    if not (problem := _problem()):
        return None
    temporary = TemporaryDirectory(prefix="triton-qsa-")
    os.environ[VARIABLE] = temporary.name
    logger.warning(
        "Triton's cache folder can't be used (%s), so every start compiles the kernels again. Set %s to a folder that "
        "this user can write to.",
        problem,
        VARIABLE,
    )
    return temporary
