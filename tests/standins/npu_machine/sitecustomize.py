"""Python imports this at start-up when its folder is on PYTHONPATH."""

import json
import os
import sys

if not any("resource_tracker" in argument for argument in sys.orig_argv):
    from pytest import MonkeyPatch  # noqa: PT013

    from tests.standins.npu_machine import VARIABLE, StandinNpu

    StandinNpu(**json.loads(os.environ[VARIABLE])).install(MonkeyPatch())
