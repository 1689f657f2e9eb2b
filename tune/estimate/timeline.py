"""Writes what each pipe does and when, in the JSON form of Chrome's traces, which Perfetto opens."""

import json
from pathlib import Path
from typing import Any

from tune.chip.rates import Rates
from tune.estimate.call import Estimate


def write_timeline(path: Path, estimate: Estimate, rates: Rates) -> None:
    """Each launch is a process, which shows the longest of its programs that were run. Each pipe is a thread."""
    events: list[dict[str, Any]] = []
    start = 0.0
    for process, (kernel, launch) in enumerate(estimate.launches, 1):
        shown = max(launch.timed.values(), key=lambda timed: sum(timed.path(rates, estimate.soc).values()))
        spans = list(shown.spans(rates, estimate.soc))
        threads = {
            lane: 100 * process + place for place, lane in enumerate(sorted({cost.lane for cost, _, _ in spans}))
        }
        events.append({"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"{kernel}, modelled"}})
        for lane, thread in threads.items():
            events.append({"ph": "M", "pid": process, "tid": thread, "name": "thread_name", "args": {"name": lane}})
        for cost, begins, duration in spans:
            first, last = (int(1000 * (start + us)) for us in (begins, begins + duration))  # Whole ns never overlap.
            times = {"ts": first / 1000, "dur": (last - first) / 1000}
            events.append({"ph": "X", "pid": process, "tid": threads[cost.lane], "name": cost.label, **times})
        start += sum(shown.path(rates, estimate.soc).values())
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
