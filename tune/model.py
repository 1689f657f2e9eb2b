"""Models the ops' time on an Ascend SoC from what Huawei's compiler makes of them. Nothing here is a measurement."""

import argparse
import json
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from triton_qsa.bench.catalogue import PAGE_SIZE
from triton_qsa.bench.indexer import IndexBatch
from triton_qsa.bench.layer import print_layers
from triton_qsa.bench.workloads import chosen_inputs, mean_context, valid_slots
from triton_qsa.cli.options import add_inputs
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.attention.op import BLOCK_OP, TOKEN_OP, AttentionShape, tuned_rows
from triton_qsa.core.backward.op import BLOCK_BACKWARD, TOKEN_BACKWARD
from triton_qsa.core.indexer.config import SelectConfig
from triton_qsa.core.indexer.op import IndexerShape, indexer_bucket
from triton_qsa.core.op import bucket_of
from triton_qsa.core.sizes import BLOCK_SIZE, is_decode
from triton_qsa.dispatch.lookup import first_config
from triton_qsa.dispatch.table import SHAPES
from triton_qsa.kernels.attention.plan import PLAN_KERNELS
from tune.chip.rates import CAUTIOUS, MODELLED, SOCS, shipped
from tune.chip.run import SCHEDULE, best_source
from tune.chip.timing import weighed
from tune.estimate.attention import Call, estimate
from tune.estimate.call import Estimate
from tune.estimate.selection import cube_floor_us, estimate_plain, estimate_selection
from tune.estimate.timeline import write_timeline
from tune.probe import rates_from
from tune.processes import in_new_processes
from tune.standin_device import standin_device, standin_stack

OPS = BLOCK_OP, TOKEN_OP
BACKWARD_OF = {BLOCK_OP: BLOCK_BACKWARD, TOKEN_OP: TOKEN_BACKWARD}
DEFAULT_SOC = "Ascend910_9362"
PACKED_CANN_US = 3.17  # Per row and KV head at 2,048 slots, as profiled by Huawei on 20 cores.
Record = dict[str, Any]


def _finish(args: argparse.Namespace, case: Record, result: Estimate) -> Record:
    record = case | {"soc": args.soc} | result.record(args.figures)
    if "tile_share" in record:
        record["planning_us"] = sum(record["kernels"].get(name.removesuffix("_kernel"), 0) for name in PLAN_KERNELS)
    print(*_lines(record, args), sep="\n", flush=True)
    if args.timeline:
        name = re.sub(r"\W+", "-", "{op} {workload} {shape}".format(**record)).strip("-")
        write_timeline(args.timeline / f"{name}.json", result, args.figures[MODELLED])
    return record


def model(args: argparse.Namespace, op: str, shapes: list[tuple[int, int]]) -> list[Record]:
    records = []
    with standin_device(args.soc) as launches:
        for name, blocks, scattered in chosen_inputs(args):
            for heads in shapes if op == TOKEN_OP or not scattered else ():
                table_tokens = blocks.page_table.shape[1] * PAGE_SIZE
                shape, (rows, top_k) = SHAPES[op](*heads), blocks.indices.shape
                bucket = bucket_of(op, shape, tuned_rows(op, shape, rows, len(blocks.page_table)), top_k, table_tokens)
                config = first_config(bucket, standin_stack(args.soc))
                assert isinstance(config, TileConfig)
                call = Call(launches, op, blocks, heads, scattered, args.source)
                result, tile_share = estimate(call, config, SOCS[args.soc], sample=not args.whole)
                case = {
                    "op": op,
                    "workload": name,
                    "shape": AttentionShape(*heads).label,
                    "q_heads": heads[0],
                    "kv_heads": heads[1],
                }
                size = {"rows": len(blocks.positions), "context": mean_context(blocks), "tile_share": tile_share}
                baseline = {"baseline_us": PACKED_CANN_US * heads[1] * valid_slots(blocks) / 2048}
                records.append(_finish(args, case | size | (baseline if op in OPS else {"baseline_us": None}), result))
    return records


def model_selection(args: argparse.Namespace, heads: int, dim: int) -> list[Record]:
    records, soc, shape = [], SOCS[args.soc], IndexerShape(heads, 1, dim)
    with standin_device(args.soc) as launches:
        for name, blocks, _ in (inputs for inputs in chosen_inputs(args) if not inputs[2]):
            rows, top_k = blocks.indices.shape
            paged = is_decode(rows, len(blocks.page_table))
            inputs = IndexBatch(blocks.request_ids, blocks.positions, shape, top_k, torch.device("cpu"), paged)
            bucket = indexer_bucket(shape, rows, top_k, int(blocks.positions.max()) // BLOCK_SIZE, paged)
            config = first_config(bucket, standin_stack(args.soc))
            assert isinstance(config, SelectConfig)
            case = {"op": bucket.form, "workload": name, "shape": shape.label, "q_heads": heads, "kv_heads": 1}
            size = {"rows": rows, "context": mean_context(blocks)}
            baselines = {"baseline_us": None, "cube_floor_us": cube_floor_us(inputs, soc)}
            if not paged:
                plain = estimate_plain(launches, inputs, soc, args.source)
                baselines["baseline_us"] = plain.us(args.figures[MODELLED])
                baselines["baseline_cautious_us"] = plain.us(args.figures[CAUTIOUS])
            result = estimate_selection(launches, inputs, config, soc, args.source, sample=not args.whole)
            records.append(_finish(args, case | size | baselines, result))
    return records


def _ratios(record: Record) -> tuple[float, float]:
    """A baseline that is itself modelled has a cautious figure too."""
    cautious_baseline = record.get("baseline_cautious_us", record["baseline_us"])
    return record["baseline_us"] / record["modelled_us"], cautious_baseline / record["cautious_us"]


def _largest(amounts: dict[str, float], count: int, total: float) -> list[str]:
    return [f"{name} {us / total:.0%}" for name, us in Counter(amounts).most_common(count)]


def _lines(record: Record, args: argparse.Namespace) -> list[str]:
    """The two vector cores count as one."""
    total = record["modelled_us"]
    ratios = "{:8.2f}{:9.2f}".format(*_ratios(record)) if record["baseline_us"] else f"{'-':>8}{'-':>9}"
    pipes = {pipe.replace("vector0", "vector"): us for pipe, us in record["pipes"].items() if "vector1" not in pipe}
    line = f"{record['op']:32}{record['workload']:13} {record['shape']:7}{total:11.0f}{ratios}"
    busiest = ", ".join(_largest(pipes, args.pipes, total))
    if "cube_floor_us" in record:
        line += f"{'':13}  {busiest}; the cube's floor is {record['cube_floor_us'] / total:.0%} of it"
    else:
        line += f"{record['tile_share']:7.0%}{record['planning_us'] / total:6.0%}  {busiest}"
    steps = ((step["us"], "    {kernel:13}{pipe:13}{cause:18}".format(**step)) for step in record["critical_path"])
    path = weighed(*((us, {re.sub(r"vector\d(.{6})", r"vector\1 ", step): 1}) for us, step in steps))
    return [line, *_largest(path, args.path, total)]


def _print_backward(op: str, records: list[Record]) -> None:
    forward = {(record["workload"], record["shape"]): record for record in records if record["op"] == op}
    pairs = [(own, forward[own["workload"], own["shape"]]) for own in records if own["op"] == BACKWARD_OF[op]]
    for figure in ("modelled", "cautious") if pairs else ():
        ratios = [own[f"{figure}_us"] / other[f"{figure}_us"] for own, other in pairs]
        times = f"{geometric_mean(ratios):.2f} times as long as the forward pass, and at most {max(ratios):.2f}"
        print(f"{BACKWARD_OF[op]}: {figure}, it takes {times}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tune.model", description=__doc__)
    add = parser.add_argument
    add("--soc", choices=SOCS, help=f"by default, that of --rates, or else {DEFAULT_SOC}")
    add("--op", nargs="*", choices=OPS, default=OPS)
    add("--backward", action="store_true", help="add each op's backward pass, and compare it with the forward one")
    add_inputs(parser)
    add("--pipes", type=int, default=2, metavar="N", help="show the N busiest pipes")
    add("--path", type=int, default=0, metavar="N", help="show the N largest parts of the critical path")
    add("--timeline", type=Path, metavar="FOLDER", help="write a file there for each line, which Perfetto opens")
    add("--rates", type=Path, metavar="FILE", help="take the rates from what `triton-qsa probe` or `report` wrote")
    add("--whole", action="store_true", help="run every tile, and not a sample; that is slow")
    add("--schedule", dest="source", action="store_const", const=SCHEDULE, default=best_source(),
        help="run the scheduled IR, even where the compiler gives the instruction stream")  # fmt: skip
    args = parser.parse_args()
    try:
        soc, args.figures = rates_from(args.rates) if args.rates else (DEFAULT_SOC, shipped())
        args.soc = args.soc or soc
        if args.timeline:
            args.timeline.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return args


def main() -> int:
    args = _parse()
    source = "scheduled IR" if args.source == SCHEDULE else "instruction stream"
    print(f"Modelled for {args.soc}, from the {source}. A ratio is packed CANN's time, measured on a 910B4, over ours.")
    if args.indexer:
        print("For the indexer, it is the modelled time of writing all the scores and sorting them, over ours.")
    print(f"{'op':32}{'workload':14}{'heads':7}modelled us   ratio cautious  tiled  plan  busiest pipes", flush=True)
    halves = filter(None, (args.heads[::2], args.heads[1::2]) if len(args.op) == 1 else (args.heads,))
    ops = [*args.op, *(BACKWARD_OF[op] for op in args.op if args.backward)]
    jobs = [partial(model, args, op, shapes) for shapes in halves for op in ops]
    jobs += [partial(model_selection, args, *shape) for shape in args.indexer]
    records = [record for own in in_new_processes(jobs) for record in own]
    for op in dict.fromkeys(record["op"] for record in records if record["baseline_us"]):
        ratios, cautious = zip(*(_ratios(record) for record in records if record["op"] == op), strict=True)
        means = f"{geometric_mean(ratios):.2f}x (cautious {geometric_mean(cautious):.2f}x)"
        print(f"{op}: modelled geometric mean {means}, least {min(ratios):.2f}x (cautious {min(cautious):.2f}x)")
    for op in args.op if args.backward else ():
        _print_backward(op, records)
    selections = (record for record in records if "cube_floor_us" in record)
    print_layers("modelled", "modelled_us", selections, (record for record in records if record["op"] == BLOCK_OP))
    if args.json:
        args.json.write_text(json.dumps(records, indent=1))
    if args.plot:
        from triton_qsa.bench.plot import plot

        lines = [record | {"contender": record["op"]} for record in records]
        plot(lines, "modelled_us", f"Modelled for {args.soc}; not a measurement", args.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
