import numpy as np
import pytest

from tests.support import ON_CPU, batch
from triton_qsa.kernels import tile


@pytest.mark.skipif(not ON_CPU, reason="watches the interpreter's memory")
def test_no_stage_touches_what_another_writes_in_the_same_beat(triton_run, memory, monkeypatch):
    """The interpreter runs a beat's stages in order, but Ascend's cores run them at once."""
    beats = []
    mark_queries = tile.mark_queries

    def start_program(*args):
        memory.log = []
        mark_queries(*args)

    def rendezvous():
        loads, stores = ([at for kind, at in memory.log if kind == wanted] for wanted in ("load", "store"))
        written = np.concatenate([np.zeros(0, np.uint64), *stores])
        assert len(np.unique(written)) == len(written)
        assert not np.isin(np.concatenate(loads), written).any()
        beats.append(len(written))
        memory.log = []

    monkeypatch.setattr(tile, "mark_queries", start_program)
    monkeypatch.setattr(tile, "rendezvous", rendezvous)
    triton_run.blocks(batch((2000, 20), (10, 20), (600, 10), heads=(12, 1), top_k=160), path="tile")
    assert len(beats) > 20


def test_a_tile_that_is_left_out_between_two_that_are_not(triton_run):
    decode = [(50 + request, 1) for request in range(8)]
    triton_run.blocks(batch((90, 16), *decode, (70, 16), heads=(16, 1)), path="t" * 16 + "r" * 8 + "t" * 16)
