"""`triton-qsa check`: every backend that this machine has, against the reference."""

import os
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from triton_qsa import machine, proof, reference
from triton_qsa.backends.triton import record_paths
from triton_qsa.bench.catalogue import SHIPPED_SHAPES, Request
from triton_qsa.bench.workloads import Inputs, make_batch
from triton_qsa.cli.info import print_stack, unavailable
from triton_qsa.ops.attention import block_sparse_attention, sparse_attention


@dataclass(frozen=True)
class Trial:
    selection: str  # "blocks" for the block op; "slots" or "scattered" for the token op.
    heads: tuple[int, int]
    requests: tuple[Request, ...]
    path: str = "tile"  # What the Triton backend must take for most rows.
    top_k: int = 512
    dtype: torch.dtype = torch.bfloat16

    @property
    def label(self) -> list[str]:
        dtype = "bf16" if self.dtype == torch.bfloat16 else "fp16"
        rows = sum(request.rows for request in self.requests)
        return [self.selection, "({},{})".format(*self.heads), dtype, f"{rows} x {4 * self.top_k + 3}"]


def trials(on_accelerator: bool, full: bool) -> Iterator[Trial]:
    """The interpreter takes seconds over one tile of full width, so it gets few rows."""
    for selection in ("blocks", "slots"):
        yield Trial(selection, (24, 2), (Request(6016, 257 if on_accelerator else 8),))
    for heads in SHIPPED_SHAPES[1:]:
        if on_accelerator:
            yield Trial("blocks", heads, (Request(6016, 1000), Request(5, 257)))
        else:
            yield Trial("blocks", heads, (Request(99, 5), Request(5, 5)), top_k=16)
    top_k = 512 if on_accelerator else 16
    yield Trial("blocks", (12, 1), (Request(301, 10),), top_k=top_k, dtype=torch.float16)
    yield Trial("blocks", (12, 1), (Request(1001, 1000 if on_accelerator else 4),))  # Pages are read in place.
    yield Trial("slots", (12, 1), (Request(3001, 4),))  # The union is split over cores.
    yield Trial("scattered", (24, 2), (Request(3001, 3),), "row", top_k)
    if full:
        for selection in ("blocks", "slots"):
            yield Trial(selection, (16, 2), (Request(57_726, 7_810),))


def _run_trial(trial: Trial, backends: list[str], device: torch.device) -> Iterator[tuple[str, str, str, str | None]]:
    """Each backend's name, path, error and fault."""
    batch = make_batch(trial.requests, trial.heads, top_k=trial.top_k, dtype=trial.dtype, device=device)
    inputs = Inputs(batch, scattered=trial.selection == "scattered")
    rows, expected = inputs.sampled_rows, inputs.expected
    op, arguments = (block_sparse_attention, batch) if trial.selection == "blocks" else (sparse_attention, inputs.slots)
    for backend in backends:
        try:
            with record_paths() as paths:
                out, lse = (x.cpu()[rows] for x in op(*arguments, backend=backend, return_lse=True))
        except Exception as error:
            yield backend, "-", "-", f"{type(error).__name__}: {error}"
            continue
        path, fault = "-", reference.mismatch((out, lse), expected)
        if paths:
            share = float(paths[0].float().mean())
            path = "tile" if share == 1 else "row" if share == 0 else f"{share:.1%} tile"
            if (share > 0.9) != (trial.path == "tile"):
                fault = fault or f"it should have taken the {trial.path} path"
        yield backend, path, f"{reference.relative_l2(out, expected[0]):.4f}", fault


def run(options: Namespace) -> int:
    device = machine.default_device()
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    if options.full and machine.interpreting():
        raise SystemExit("triton-qsa: --full needs an NPU or a GPU; Triton's interpreter would take hours over it")
    print_stack(device)
    if machine.interpreting():
        print("The Triton kernels run in Triton's interpreter, on the CPU.")
    reasons = unavailable(device)
    backends = [name for name, reason in reasons.items() if reason is None and (name != "cann" or device.type == "npu")]

    table = Table("selection", "heads", "dtype", "rows x width", "backend", "path", "rel. L2", "verdict", box=None)
    faults = [("triton", reasons["triton"])] if reasons["triton"] else []
    progress = Console(stderr=True)
    planned = list(trials(not machine.interpreting(), options.full))
    for trial in track(planned, "Checking", console=progress, transient=True, disable=not progress.is_terminal):
        for backend, path, error, fault in _run_trial(trial, backends, device):
            table.add_row(*trial.label, backend, path, error, Text("FAIL", "red") if fault else Text("ok", "green"))
            faults += [(backend, f"{' '.join(trial.label)}: {fault}")] if fault else []
    Console().print(table)

    if "cann" not in backends:
        print(f"Not checked: cann ({reasons['cann'] or 'there is no NPU'})")
    for backend, fault in faults:
        print(f"FAIL {backend}: {fault}")
    if device.type == "npu" and not machine.interpreting():
        proof.record(device, passed=all(backend != "triton" for backend, _ in faults))
        print(f'backend="auto" {"will" if proof.exists(device) else "will not"} use the Triton kernels on this stack.')
    print(f"{len(faults)} of the checks failed." if faults else f"All {table.row_count} checks passed.")
    return int(bool(faults))
