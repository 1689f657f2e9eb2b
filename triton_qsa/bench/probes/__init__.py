"""Small kernels, each of which spends most of its time on one rate of the cost model.

`kernels` has them, and `catalogue` says how each is launched. Importing either fixes the kernels' target.
"""

import re

# What `triton-qsa probe` prints, and `python -m tune.model --rates` reads.
LINE = "probe {rate:18}{ns:12.2f} ns  {turn}"
READ_LINE = re.compile(r"^\s*probe\s+(\w+)\s+(\S+)\s+ns\b", re.MULTILINE | re.IGNORECASE)
REHEARSAL = "This is a rehearsal in Triton's interpreter. Its times mean nothing."
