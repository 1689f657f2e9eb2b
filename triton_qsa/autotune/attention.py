"""How attention is checked and tuned."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import torch

from triton_qsa.autotune.trials import TINY_TOP_K, Trial, Window
from triton_qsa.autotune.tunable import Axes, Tunable, compiler_axes, in_every_form
from triton_qsa.bench.attention import AttentionInputs, random_batch
from triton_qsa.bench.catalogue import TOP_K, Request
from triton_qsa.bench.inputs import Call
from triton_qsa.bench.workloads import Batch
from triton_qsa.core.attention.config import MAX_CHUNK_MIB, MAX_QUERIES, MAX_TILE_ROWS, STEP_TOKENS, TileConfig
from triton_qsa.core.op import Bucket, Shape
from triton_qsa.core.recordings import read_windows
from triton_qsa.core.sizes import BLOCK_SIZE, DRAFT_ROWS, row_width
from triton_qsa.kernels.attention.tiling import fill_cores, padded_rows, tiling
from triton_qsa.ops.attention import block_sparse_attention, sparse_attention

# A bucket can't tell decode from verify, so two workloads have both.
WORKLOADS = {
    "decode": (Request(8_000, 1),) * 4,
    "decode and verify": (Request(8_000, 1),) * 16 + (Request(8_000, 4),) * 4,
    "many requests": (Request(8_000, 1),) * 64 + (Request(8_000, 4),) * 16,
    "short chunk": (Request(16_000, 256),),
    "first chunk": (Request(0, 4_000),),
    "later chunk": (Request(8_000, 8_000),),
    "long context": (Request(56_000, 8_000),),
}


class Attention(Tunable):
    workloads = WORKLOADS

    def window_trials(self, shape: Shape, path: Path, copies: int) -> dict[Bucket, Trial]:
        """For each bucket that the file has windows for, the one with the median number of distinct blocks."""
        by_bucket = defaultdict(list)
        for name, (indices, positions) in read_windows(path).items():
            # The journal knows a trial by its name, which must change with its contents.
            digest = hashlib.sha256(indices.numpy().tobytes() + positions.numpy().tobytes()).hexdigest()[:8]
            window = Window(path, name, copies, (copies * len(positions), int(positions.max()) + 1))
            distinct = len(indices.unique())
            for trial in in_every_form(Trial(f"{name} x{copies} {digest}", shape, window, indices.shape[1])):
                by_bucket[trial.bucket].append((distinct, name, trial))
        return {bucket: sorted(windows)[len(windows) // 2][-1] for bucket, windows in by_bucket.items()}

    def own_proving_trials(self, shape: Shape) -> list[Trial]:
        return [Trial("no blocks", shape, (Request(3001, 70),), selection="scattered")]

    def check_trials(self, shapes: Sequence[Shape], tiny: bool) -> Iterator[Trial]:
        """Even the interpreter gets the first shape at full width."""
        first, last = shapes[0], shapes[-1]
        top_k = TINY_TOP_K if tiny else TOP_K
        mixed = (Request(99, 5), Request(5, 5)) if tiny else (Request(6016, 1000), Request(5, 257))
        other_dtype = msgspec.structs.replace(last, dtype="float16" if last.dtype == "bfloat16" else "bfloat16")
        for trial in (
            *in_every_form(Trial("one request", first, (Request(6016, 8 if tiny else 257),))),
            *(Trial("two requests", shape, mixed, top_k) for shape in shapes[1:]),
            Trial("few rows", other_dtype, (Request(301, 10),), top_k),
            Trial("in place", last, (Request(1001, 4 if tiny else 1000),)),
            Trial("split", last, (Request(3001, 4),), selection="slots"),
        ):
            yield replace(trial, path="tile" if trial.shape.group <= MAX_TILE_ROWS else "row")
        yield Trial("no blocks", first, (Request(3001, 3),), top_k, "scattered", "row")

    def batch(self, trial: Trial, device: torch.device) -> Batch:
        batch = random_batch(trial.shape, trial.blocks(), device)
        return Batch(*batch[:3], *(indices.long() for indices in batch[3:])) if trial.int64 else batch

    def inputs(self, trial: Trial, device: torch.device) -> AttentionInputs:
        return AttentionInputs(self.batch(trial, device), scattered=trial.selection == "scattered")

    def call(self, trial: Trial, inputs: AttentionInputs, backend: str, return_lse: bool) -> Call:
        if trial.selection == "blocks":
            return partial(block_sparse_attention, *inputs.batch, backend=backend, return_lse=return_lse)
        return partial(sparse_attention, *inputs.slots, backend=backend, return_lse=return_lse)

    def width(self, trial: Trial) -> int:
        return row_width(trial.top_k)

    def axes(self, bucket: Bucket, device_type: str) -> Axes:
        full, half = (min(rows // bucket.shape.group, MAX_QUERIES) for rows in (MAX_TILE_ROWS, MAX_TILE_ROWS // 2))
        least = 1 if bucket.rows <= DRAFT_ROWS else DRAFT_ROWS  # Unless cores are idle, draft rows share a gather.
        return {
            "queries": (full, half, min(half, 16), min(full, least), 0),  # Past 16, the masks are twice as high.
            "segment": (128, 256, 512, 1024),
            "max_context": (1.0, 2.0, 4.0, 8.0),
            "max_share": (0.5, 0.7, 0.9, 1.0),
            "chunk_mib": (MAX_CHUNK_MIB, MAX_CHUNK_MIB // 2, MAX_CHUNK_MIB // 4),
            **compiler_axes(device_type),
        }

    def fits_gpu(self, config: TileConfig, shape: Shape, shared_kib: int) -> bool:
        """The fused kernel's shared memory holds Q, and a step of K and of V for each stage."""
        rows = padded_rows(config.queries, shape.group) + (config.num_stages or 2) * 2 * STEP_TOKENS
        return config.staged or not config.queries or rows * shape.dim * 2 // 1024 <= shared_kib

    def effect(self, config: TileConfig, bucket: Bucket, cores: int) -> Hashable:
        if not config.queries:
            return None
        _, shape, rows, width, table_tokens = bucket
        if not config.staged:  # A GPU reads no context whole, and its segment only limits the splits.
            queries, spare_cores, max_share = fill_cores(config, rows, shape.kv_heads, cores)
            limit = config.segment if spare_cores > 1 else config.chunk_mib
            return padded_rows(config.queries, shape.group), queries, max_share, limit, *config.options.items()
        dtype = getattr(torch, shape.dtype)
        sizes = tiling(config, rows, shape.group, shape.kv_heads, shape.dim, dtype, width // BLOCK_SIZE, cores)
        read_whole = min(config.max_context * width, table_tokens)
        return sizes, config.segment, read_whole, *config.options.items()
