"""The tests in `inside` need the stand-in for torch-npu, and so a process of their own. `test_npu.py` starts it."""

import os

collect_ignore = [] if "STANDIN_TOOLKIT" in os.environ else ["inside"]
