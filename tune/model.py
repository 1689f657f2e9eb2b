"""Models the ops' time on an Ascend SoC from the scheduled IR of Huawei's compiler. Nothing here is a measurement."""

import argparse
import json
import sys
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch

from triton_qsa.bench.catalogue import PAGE_SIZE
from triton_qsa.bench.indexer import IndexBatch
from triton_qsa.bench.layer import print_layers
from triton_qsa.bench.workloads import chosen_inputs, is_decode, mean_context, valid_slots
from triton_qsa.cli.options import add_inputs
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.attention.op import BLOCK_OP, TOKEN_OP, AttentionShape, attention_bucket
from triton_qsa.core.indexer.config import SelectConfig
from triton_qsa.core.indexer.op import IndexerShape, indexer_bucket
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.dispatch.lookup import first_config
from triton_qsa.kernels.attention.plan import PLAN_KERNELS
from tune.estimate import Call, estimate
from tune.estimate_selection import cube_floor_us, estimate_plain, estimate_selection
from tune.processes import in_new_processes
from tune.schedule.rates import SOCS
from tune.standin_device import standin_device, standin_stack

OPS = BLOCK_OP, TOKEN_OP
PACKED_CANN_US = 3.17  # Per row and KV head at 2,048 slots, as profiled by Huawei on 20 cores.
FIGURES = ("modelled_us", "serial_us", "slow_copy_us")


def model(args: argparse.Namespace, op: str) -> list[dict[str, Any]]:
    records = []
    with standin_device(args.soc) as launches:
        for name, blocks, scattered in chosen_inputs(args):
            for heads in args.heads if op == TOKEN_OP or not scattered else ():
                table_tokens = blocks.page_table.shape[1] * PAGE_SIZE if op == BLOCK_OP else None
                bucket = attention_bucket(AttentionShape(*heads), len(blocks.positions), blocks.width, table_tokens)
                config = first_config(bucket, standin_stack(args.soc))
                assert isinstance(config, TileConfig)
                result = estimate(Call(launches, op, blocks, heads, scattered), config, SOCS[args.soc])
                baseline = PACKED_CANN_US * heads[1] * valid_slots(blocks) / 2048
                case = {
                    "op": op,
                    "soc": args.soc,
                    "workload": name,
                    "shape": bucket.shape.label,
                    "q_heads": heads[0],
                    "kv_heads": heads[1],
                }
                size = {"rows": len(blocks.positions), "context": mean_context(blocks)}
                planning = sum(result.kernels[kernel.removesuffix("_kernel")] for kernel in PLAN_KERNELS)
                records.append(case | size | {"baseline_us": baseline, "planning_us": planning} | vars(result))
                print(_line(records[-1], args.pipes), flush=True)
    return records


def model_selection(args: argparse.Namespace) -> list[dict[str, Any]]:
    records, soc = [], SOCS[args.soc]
    with standin_device(args.soc) as launches:
        for name, blocks, scattered in chosen_inputs(args):
            for shape in (IndexerShape(heads, 1, dim) for heads, dim in args.indexer if not scattered):
                rows, top_k = blocks.indices.shape
                paged = is_decode(rows, len(blocks.page_table))
                inputs = IndexBatch(blocks.request_ids, blocks.positions, shape, top_k, torch.device("cpu"), paged)
                bucket = indexer_bucket(shape, rows, top_k, int(blocks.positions.max()) // BLOCK_SIZE, paged)
                config = first_config(bucket, standin_stack(args.soc))
                assert isinstance(config, SelectConfig)
                case = {"op": bucket.form, "soc": args.soc, "workload": name, "shape": shape.label}
                size = {"q_heads": shape.q_heads, "kv_heads": 1, "rows": rows, "context": mean_context(blocks)}
                baselines = {"baseline_us": None, "cube_floor_us": cube_floor_us(inputs, soc)}
                if not paged:
                    plain = estimate_plain(launches, inputs, soc)
                    baselines |= {f"baseline_{figure}": getattr(plain, figure) for figure in FIGURES[1:]}
                    baselines["baseline_us"] = plain.modelled_us
                records.append(case | size | baselines | vars(estimate_selection(launches, inputs, config, soc)))
                print(_line(records[-1], args.pipes), flush=True)
    return records


def _ratio(record: dict[str, Any], figure: str) -> float:
    """A baseline that is itself modelled has cautious figures too."""
    return float(record.get(f"baseline_{figure}", record["baseline_us"]) / record[figure])


def _line(record: dict[str, Any], pipes: int) -> str:
    ratios = "".join(f"{_ratio(record, figure):8.2f}" if record["baseline_us"] else f"{'-':>8}" for figure in FIGURES)
    total = record["modelled_us"]
    pipes_once = {pipe: us for pipe, us in record["pipes"].items() if "vector1" not in pipe}
    busiest = sorted(pipes_once, key=pipes_once.__getitem__, reverse=True)[:pipes]
    shares = ", ".join(f"{pipe.replace('vector0', 'vector')} {pipes_once[pipe] / total:.0%}" for pipe in busiest)
    case = f"{record['op']:23}{record['workload']:13} {record['shape']:7}{total:11.0f}{ratios}"
    if "cube_floor_us" in record:
        return f"{case}{'':13}  {shares}; the cube's floor is {record['cube_floor_us'] / total:.0%} of it"
    return f"{case}{record['tile_share']:7.0%}{record['planning_us'] / total:6.0%}  {shares}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tune.model", description=__doc__)
    parser.add_argument("--soc", choices=SOCS, default="Ascend910_9362")
    parser.add_argument("--op", nargs="+", choices=OPS, default=OPS)
    add_inputs(parser)
    parser.add_argument("--pipes", type=int, default=2, metavar="N", help="show the N busiest pipes")
    args = parser.parse_args()

    print(f"Modelled for {args.soc}. The three ratios are packed CANN's time, measured on a 910B4, over ours.")
    if args.indexer:
        print("For the indexer, they are the modelled time of writing all the scores and sorting them, over ours.")
    print(
        f"{'op':23}{'workload':14}{'heads':7}modelled us   ratio  serial  250 ns  tiled  plan  busiest pipes",
        flush=True,
    )
    jobs = [partial(model, args, op) for op in args.op]
    by_op = in_new_processes([*jobs, partial(model_selection, args)] if args.indexer else jobs)
    for records in filter(None, ([record for record in own if record["baseline_us"]] for own in by_op)):
        ratios = [[_ratio(record, figure) for record in records] for figure in FIGURES]
        means = "{:.2f}x (serial {:.2f}x; at 250 ns a copy {:.2f}x)".format(*map(geometric_mean, ratios))
        print(f"{records[0]['op']}: modelled geometric mean {means}, least {min(ratios[0]):.2f}x")
    records = [record for records in by_op for record in records]
    selections = (record for record in records if record["op"] not in OPS)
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
