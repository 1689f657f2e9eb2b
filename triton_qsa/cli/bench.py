"""`triton-qsa bench`: our ops and every peer that imports, checked and timed in one run."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from triton_qsa.bench.attention import AttentionInputs
from triton_qsa.bench.contenders import SUITES, contenders, is_ours
from triton_qsa.bench.inputs import Inputs, UnsuitedError
from triton_qsa.bench.layer import print_layers
from triton_qsa.bench.measure import dispatch_overhead_us, measure, planning_us
from triton_qsa.bench.workloads import chosen_inputs, mean_context
from triton_qsa.cli.info import print_stack
from triton_qsa.cli.shapes import chosen_shapes
from triton_qsa.core import machine
from triton_qsa.core.indexer.op import INDEXER
from triton_qsa.core.op import Shape

CPU_ROWS = 32
PLOT = "triton_qsa.bench.plot"
COLUMNS = {"p20_us": ("p20 us", ".0f"), "p50_us": ("p50 us", ".0f"), "p80_us": ("p80 us", ".0f"),
           "tflops": ("TFLOPS", ".3g"), "peak_mib": ("peak MiB", ".0f"), "tile_share": ("tiled", ".0%"),
           "ratio": ("x ours", ".2f")}  # fmt: skip


def _contest(op: str, inputs: Inputs, runs: int, graph: bool) -> Iterator[dict[str, Any]]:
    """A record for each contender. `ratio` is its median time over that of the first of ours."""
    ours = None
    for name, prepare in contenders(op, inputs.device.type).items():
        try:
            record: dict[str, Any] = measure(prepare(inputs), inputs, runs, graph)
        except Exception as error:
            if isinstance(error, UnsuitedError if is_ours(name) else (ImportError, ValueError)):
                yield {"contender": name, "skipped": str(error)}
            else:
                yield {"contender": name, "failed": f"{type(error).__name__}: {error}"}
        else:
            ours = ours or (record["p50_us"] if name.endswith(" op") else None)
            yield {"contender": name, **record, "ratio": ours and record["p50_us"] / ours}


def _records(options: Namespace, shapes: list[Shape], top_k: int, device: torch.device) -> Iterator[dict[str, Any]]:
    """Each result is also shown as it comes, so that a log has it even if this process is killed."""
    progress = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True, style="dim")
    for name, blocks, scattered in chosen_inputs(options, top_k):
        if device.type == "cpu":
            last = {field: getattr(blocks, field)[-CPU_ROWS:] for field in ("indices", "request_ids", "positions")}
            blocks = blocks._replace(**last)
        size = {"rows": len(blocks.positions), "context": mean_context(blocks), "top_k": blocks.indices.shape[1]}
        timed_ops = set()
        for shape in (shape for op in SUITES for shape in shapes if shape.op == op):
            try:
                inputs = SUITES[shape.op].make_inputs(shape, blocks, scattered, device)
            except UnsuitedError:
                continue
            progress.print(f"Timing {name} with {shape}, at a top_k of {size['top_k']}")
            timed_ops.add(shape.op)
            case = {"workload": name, "shape": shape.label, "q_heads": shape.q_heads, "kv_heads": shape.kv_heads,
                    "dim": shape.dim, "dtype": shape.dtype}  # fmt: skip
            for record in _contest(shape.op, inputs, options.runs, options.graph):
                if "skipped" not in record:
                    progress.print(f"  {record['contender']}:", record.get("failed") or f"{record['p50_us']:.0f} us")
                if INDEXER in timed_ops and record["contender"] == "triton block op" and "p50_us" in record:
                    assert isinstance(inputs, AttentionInputs)  # A whole layer shows its planning apart.
                    record["planning_us"] = planning_us(inputs, options.runs, options.graph)
                yield case | size | record


def _print(records: list[dict[str, Any]]) -> None:
    table = Table("workload", "heads", "contender", *(title for title, _ in COLUMNS.values()), box=None)
    for record in (record for record in records if "p50_us" in record):
        figures = ("-" if record[name] is None else format(record[name], style) for name, (_, style) in COLUMNS.items())
        table.add_row(Text(record["workload"]), record["shape"], record["contender"], *figures)
    Console(width=160).print(table)
    for kind in ("skipped", "failed"):
        for line in dict.fromkeys(f"{r['contender']} {kind}: {r[kind]}" for r in records if kind in r):
            print(line)
    timed = [record for record in records if "p50_us" in record]
    selections, attentions = ([r for r in timed if r["contender"].endswith(op)] for op in ("select op", "block op"))
    print_layers("measured", "p50_us", selections, attentions)


def _publish(result: dict[str, Any], options: Namespace) -> None:
    """The JSON, the tables, then the plot. One that fails costs no other."""
    with ExitStack() as outputs:
        if options.plot:
            plot = import_module(PLOT).plot
            outputs.callback(plot, result["records"], "p50_us", f"Measured on {result['device']}", options.plot)
        outputs.callback(_print, result["records"])
        if options.json:
            _save(result, options.json)


def _save(result: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(result, indent=1))


def run(options: Namespace) -> int:
    shapes, top_k = chosen_shapes(options)
    if options.plot:
        import_module(PLOT).check_format(options.plot)  # A missing matplotlib fails before the work, too.
    device = machine.default_device()
    if device.type != "cpu" and machine.interpreting():
        raise ValueError("TRITON_INTERPRET is set, and the interpreter's times mean nothing")
    if options.graph and device.type != "cuda":
        raise ValueError("--graph needs an NVIDIA GPU")
    print_stack(device)
    if device.type == "cpu":
        print(f"With no NPU or GPU, only the torch backend is timed, on each workload's last {CPU_ROWS} rows.")
    overhead = dispatch_overhead_us(device)
    print(f"A repeated call spends {overhead:.1f} us in Python outside its backend.")

    records: list[dict[str, Any]] = []
    stack = {"device": machine.device_name(device), "versions": machine.versions(device), "dispatch_us": overhead}
    result = {**stack, "graph": options.graph, "complete": False, "records": records}
    try:
        for record in _records(options, shapes, top_k, device):
            records.append(record)
            if options.json and (options.json.is_file() or not options.json.exists()):  # A pipe takes one document.
                _save(result, options.json)
        result["complete"] = True
    finally:
        if records:
            _publish(result, options)
    return int(any("failed" in record and is_ours(record["contender"]) for record in records))
