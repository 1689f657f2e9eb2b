"""Small inputs, the docs' examples, and a runner that holds a backend to the oracle."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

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
            taken = "".join("t" if row.all() else "?" if row.any() else "r" for row in paths[0].cpu())
            wanted = {"tile": "t" * len(q), "row": "r" * len(q)}.get("row" if self.only_rows else path, path)
            assert taken == wanted, f"the paths were {taken}, not {wanted}"
        else:
            assert not paths
        return out
