"""Small inputs, the docs' examples, and a runner that holds a backend to the oracle."""

import re
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
import torch

import triton_qsa
from triton_qsa.autotune import tasks
from triton_qsa.backends import BACKENDS, triton_cache
from triton_qsa.backends.triton import record_paths
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.workloads import make_batch
from triton_qsa.core import machine
from triton_qsa.core.attention import reference
from triton_qsa.core.attention.arguments import paged_absence
from triton_qsa.core.backward import reference as backward_reference
from triton_qsa.dispatch import choice, lookup
from triton_qsa.dispatch.journal import PROOF, Journal
from triton_qsa.dispatch.table import Result

ROOT = Path(__file__).parent.parent
DEVICE = machine.default_device()
ON_CPU = DEVICE.type == "cpu"


CACHES = (
    *(choice._decide, choice.log_once, choice._records, triton_cache.ensure),
    *(lookup._tables, lookup.absence, machine.stack, tasks._shared_inputs, paged_absence),
)


def restart():
    """Forgets what a process reads once."""
    for cached in CACHES:
        cached.cache_clear()
    if replay := sys.modules.get("triton_qsa.kernels.common.replay"):  # Importing it would import Triton too early.
        replay.record.cache_clear()


def passes(shape, candidate=None):
    """Records a pass of `check`, by default for the built-in configuration."""
    Journal(DEVICE, lookup.user_folder()).add(shape, PROOF, Result.of(candidate or shape.default_config("npu")))
    restart()
    return shape


def wrap(monkeypatch, backend, op, wrapper):
    """The backend's op becomes `wrapper(the real one, call, config)`."""
    monkeypatch.setitem(BACKENDS[backend].ops, op, partial(wrapper, BACKENDS[backend].ops[op]))


def change(monkeypatch, backend, **fields):
    monkeypatch.setitem(BACKENDS, backend, replace(BACKENDS[backend], **fields))


def doc_examples(language):
    pages = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))
    return [text for page in pages for text in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def doc_commands(start):
    lines = re.split(r"\n|&&", re.sub(r"#.*|\\\n", "", "".join(doc_examples("sh"))))
    commands = dict.fromkeys(" ".join(line.split()) for line in lines)
    return [command for command in commands if command and command.startswith(start)]


def batch(*requests, heads=(6, 1), dim=64, top_k=8, **options):
    """The block op's arguments for (prefix, rows) requests."""
    return make_batch(
        [Request(*request) for request in requests], heads, dim=dim, top_k=top_k, device=DEVICE, **options
    )


def tensors(rows, slots, heads=(6, 1), dim=64, dtype=torch.bfloat16):
    """q, k_cache and v_cache."""
    shapes = (rows, heads[0], dim), (slots, heads[1], dim), (slots, heads[1], dim)
    return [torch.randn(shape).to(DEVICE, dtype) for shape in shapes]


def indices(values, dtype=torch.int32):
    return torch.as_tensor(values).to(DEVICE, dtype)


def pack(lengths, heads=(6, 1), dim=64, top_k=8, padding=0, dtype=torch.bfloat16):
    """For documents of these lengths: Q, K and V, the packed op's selection, and the tokens that each row reads.

    Rows also list blocks that aren't complete yet, or that lie in the next document.
    """
    bounds, tokens = [0, *accumulate(lengths)], sum(lengths) + padding
    shared = torch.rand(max(lengths, default=0) // 4 + top_k)
    shared[:1] = 2  # So that no row is empty.
    blocks = (shared + torch.rand(tokens, len(shared)) / 8).topk(top_k).indices
    slots = [[] for _ in range(tokens)]
    for start, end in pairwise(bounds):
        for row in range(start, end):
            complete = (row - start + 1) // 4
            slots[row] = [start + 4 * block + i for block in blocks[row].tolist() if block < complete for i in range(4)]
            slots[row] += range(start + 4 * complete, row + 1)
    return tensors(tokens, tokens, heads, dim, dtype), (indices(blocks), torch.tensor(bounds)), slots


def rising_scores(rise, dim=64, dtype=torch.bfloat16, tokens=896):
    """The token op's arguments for three rows. The last row's scores rise by about `rise` every 128 tokens."""
    q, k, v = tensors(3, tokens, (12, 1), dim, dtype)
    q[:, :, 0], k[:, 0, 0] = 0, torch.arange(tokens) // 128
    q[2, :, 0] = rise * dim**0.5
    return q, k, v, indices(torch.arange(tokens).repeat(3, 1))


def every_other(x, axis):
    """An equal tensor, with a gap after each step along an axis."""
    return torch.stack([x, torch.full_like(x, 7)], axis + 1).select(axis + 1, 0)


class Runner:
    """Calls an op on one backend, and asserts the right result. On Triton, it also asserts the path.

    `path` is "tile", "row", or a string with a "t" or an "r" for each row.
    """

    def __init__(self, backend, only_rows=False, fused=False):
        self.backend, self.only_rows, self.fused = backend, only_rows, fused

    def slots(self, q, k, v, token_slots, scale=None, *, path):
        expected = reference.attention(q, k, v, token_slots.tolist(), scale)
        return self._check(triton_qsa.sparse_attention, (q, k, v, token_slots, scale), {}, expected, path)

    def blocks(self, b, scale=None, *, path, block_size=4):
        slots = reference.expand_blocks(*b[3:], b.k_cache.shape[1], block_size)
        expected = reference.attention(*b[:3], slots, scale)
        return self._check(triton_qsa.block_sparse_attention, (*b, scale), {"block_size": block_size}, expected, path)

    def both(self, b, scale=None, *, path):
        return self.blocks(b, scale, path=path), self.slots(*b.as_slots(), scale, path=path)

    def gradients(self, op, qkv, selection, slots, scale=None, *, path, lse=False):
        """Runs `op` forwards and backwards, for rows that attend to these lists of slots. `path` is the backward's."""
        if self.backend == "triton" and (problem := import_module("triton_qsa.kernels.backward.launch").PROBLEM):
            pytest.skip(problem)
        qkv = [x.detach().requires_grad_() for x in qkv]
        with record_paths() as paths, torch.autograd.set_multithreading_enabled(False):  # A record is a thread's own.
            results = op(*qkv, *selection, scale, backend=self.backend, **{"return_lse": True} if lse else {})
            results = results if lse else [results]
            upstream = [torch.randn(x.shape).to(x) for x in results]
            found = torch.autograd.grad(results, qkv, upstream)
        expected = backward_reference.gradients(qkv, slots, upstream, scale)
        assert (
            reference.mismatch([results[0].detach()], reference.attention(*(x.detach() for x in qkv), slots, scale))
            is None
        )
        assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in qkv]
        assert not (fault := backward_reference.mismatch(found, expected)), fault
        unselected = torch.ones(qkv[1].shape[:-2].numel(), dtype=torch.bool)
        unselected[[slot for row in slots for slot in row if slot >= 0]] = False
        assert not any(x.cpu().flatten(0, -3)[unselected].any() for x in found[1:])
        assert not found[0].cpu()[[max(row, default=-1) < 0 for row in slots]].any()
        if self.backend == "triton" and path is not None:
            self._check_path(paths[1], path)
        return found

    def pack(self, lengths, heads=(6, 1), dim=64, top_k=8, *, path="tile", padding=0, dtype=torch.bfloat16):
        """The packed op's `gradients`, for documents of these lengths."""
        qkv, selection, slots = pack(lengths, heads, dim, top_k, padding, dtype)
        return self.gradients(triton_qsa.packed_sparse_attention, qkv, selection, slots, path=path)

    def _check_path(self, flags, path):
        taken = "".join("t" if row.all() else "?" if row.any() else "r" for row in flags.cpu())
        wanted = {"tile": "t" * len(flags), "row": "r" * len(flags)}.get("row" if self.only_rows else path, path)
        assert taken == wanted, f"the paths were {taken}, not {wanted}"

    def _check(self, op, arguments, options, expected, path):
        q = arguments[0]
        with record_paths() as paths:
            out, lse = op(*arguments, **options, backend=self.backend, return_lse=True)
        assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
        assert (lse.shape, lse.dtype) == (q.shape[:2], torch.float32)
        assert not (fault := reference.mismatch((out, lse), expected)), fault
        assert reference.relative_l2(out, expected[0]) <= 0.003
        assert not out.cpu()[expected[1] == -torch.inf].any()

        if self.backend == "triton" and path is not None:
            self._check_path(paths[0], path)
        else:
            assert not paths
        return out
