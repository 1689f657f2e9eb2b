"""The package's logger."""

import logging
from functools import cache

logger = logging.getLogger("triton_qsa")


@cache
def log_once(level: int, message: str) -> None:
    logger.log(level, "%s", message)
