"""`triton-qsa bench`: our ops and every peer that imports, checked and timed in one run."""

import json
from argparse import Namespace
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from triton_qsa import machine
from triton_qsa.bench.contenders import contenders
from triton_qsa.bench.indexer import IndexInputs
from triton_qsa.bench.layer import print_layers
from triton_qsa.bench.measure import dispatch_overhead_us, measure, planning_us
from triton_qsa.bench.workloads import Inputs, chosen_inputs, fill_batch, is_decode, mean_context
from triton_qsa.cli.info import print_stack
from triton_qsa.key import Shape

CPU_ROWS = 32
COLUMNS = {"p20_us": ("p20 us", ".0f"), "p50_us": ("p50 us", ".0f"), "p80_us": ("p80 us", ".0f"),
           "tflops": ("TFLOPS", ".3g"), "peak_mib": ("peak MiB", ".0f"), "tile_share": ("tiled", ".0%"),
           "ratio": ("x ours", ".2f")}  # fmt: skip


def _contest(inputs: Inputs | IndexInputs, runs: int) -> Iterator[dict[str, Any]]:
    """A record for each contender. `ratio` is its median time over that of the first of ours."""
    ours = None
    for name, prepare in contenders(inputs.device.type, isinstance(inputs, IndexInputs)).items():
        try:
            record: dict[str, Any] = measure(prepare(inputs), inputs, runs)
        except (ImportError, ValueError) as error:
            yield {"contender": name, "skipped": str(error)}
        except Exception as error:
            yield {"contender": name, "failed": f"{type(error).__name__}: {error}"}
        else:
            ours = ours or (record["p50_us"] if name.endswith(" op") else None)
            yield {"contender": name, **record, "ratio": ours and record["p50_us"] / ours}


def _records(options: Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    progress = Console(stderr=True, markup=False, highlight=False)
    for name, blocks, scattered in chosen_inputs(options):
        if device.type == "cpu":
            last = {field: getattr(blocks, field)[-CPU_ROWS:] for field in ("indices", "request_ids", "positions")}
            blocks = blocks._replace(**last)
        size = {"rows": len(blocks.positions), "context": mean_context(blocks)}
        indexers = [Shape(heads, 1, dim, indexer=True) for heads, dim in options.indexer if not scattered]
        for shape in (*indexers, *(Shape(*heads) for heads in options.heads)):
            progress.print(f"Timing {name} at {shape.label}", style="dim")
            inputs: Inputs | IndexInputs
            if shape.indexer:
                top_k, paged = blocks.indices.shape[1], is_decode(len(blocks.positions), len(blocks.page_table))
                inputs = IndexInputs(blocks.request_ids, blocks.positions, shape, top_k, device, paged)
            else:
                inputs = Inputs(fill_batch(blocks, (shape.q_heads, shape.kv_heads), device=device), scattered)
            case = {"workload": name, "shape": shape.label, "q_heads": shape.q_heads, "kv_heads": shape.kv_heads}
            for record in _contest(inputs, options.runs):
                if indexers and record["contender"] == "triton block op" and "p50_us" in record:
                    assert isinstance(inputs, Inputs)
                    record["planning_us"] = planning_us(inputs, options.runs)
                yield case | size | record


def _print(records: list[dict[str, Any]]) -> None:
    table = Table("workload", "heads", "contender", *(title for title, _ in COLUMNS.values()), box=None)
    for record in (record for record in records if "p50_us" in record):
        figures = ("-" if record[key] is None else format(record[key], style) for key, (_, style) in COLUMNS.items())
        table.add_row(Text(record["workload"]), record["shape"], record["contender"], *figures)
    Console(width=160).print(table)
    for kind in ("skipped", "failed"):
        for line in dict.fromkeys(f"{r['contender']} {kind}: {r[kind]}" for r in records if kind in r):
            print(line)


def run(options: Namespace) -> int:
    plot = options.plot and import_module("triton_qsa.bench.plot").plot  # A missing matplotlib fails before the work.
    device = machine.default_device()
    if device.type != "cpu" and machine.interpreting():
        raise ValueError("TRITON_INTERPRET is set, and the interpreter's times mean nothing")
    print_stack(device)
    if device.type == "cpu":
        print(f"With no NPU or GPU, only the torch backend is timed, on each workload's last {CPU_ROWS} rows.")
    overhead = dispatch_overhead_us(device)
    print(f"A repeated call spends {overhead:.1f} us in Python outside its backend.")

    records = list(_records(options, device))
    _print(records)
    timed = [record for record in records if "p50_us" in record]
    selections, attentions = ([r for r in timed if r["contender"].endswith(op)] for op in ("select op", "block op"))
    print_layers("measured", "p50_us", selections, attentions)
    name = machine.device_name(device)
    if options.json:
        stack = {"device": name, "versions": machine.versions(device), "dispatch_us": overhead}
        options.json.write_text(json.dumps({**stack, "records": records}, indent=1))
    if plot:
        plot(records, "p50_us", f"Measured on {name}", options.plot)
    return int(any("failed" in record for record in records))
