import pytest
from msgspec.structs import replace

from triton_qsa.autotune.search import Search, changes
from triton_qsa.core.attention.config import default_config
from triton_qsa.core.attention.op import AttentionShape, attention_bucket
from triton_qsa.core.indexer.op import IndexerShape, indexer_bucket

NPU, GPU = default_config(12, "npu"), default_config(12, "cuda")


def neighbours(rows, table_tokens, base=NPU, device_type="npu", shared_kib=0):
    search = Search(
        attention_bucket(AttentionShape(24, 2), rows, 2051, table_tokens), base, device_type, 20, shared_kib
    )
    return [changes(config, base) for config in search.untried({base: 1.0})]


def test_prefill_searches_tiles_thresholds_chunks_and_options():
    fields = {name for change in neighbours(8192, 65_536) for name in change}
    sizes = {"queries", "segment", "max_share", "max_context", "chunk_mib"}
    assert fields == sizes | {"multibuffer", "unit_flag", "sync_solver"}


@pytest.mark.parametrize("line_3_2", [False, True])
def test_what_the_3_2_line_miscompiles_is_not_tried_there(line_3_2):
    indexer = IndexerShape(4, 1, 128)
    tried = []
    for bucket in (
        attention_bucket(AttentionShape(24, 2), 8192, 2051, None),
        indexer_bucket(indexer, 8192, 512, 9000, paged=False),
    ):
        base = bucket.shape.default_config("npu")
        tried += [changes(c, base) for c in Search(bucket, base, "npu", 20, line_3_2=line_3_2).untried({base: 1.0})]
    assert [change in tried for change in ({"unit_flag": True}, {"step": 256})] == [not line_3_2] * 2
    assert {"step": 64} in tried


def test_what_launches_nothing_new_is_not_tried():
    assert not {"max_share", "max_context", "chunk_mib"} & {name for change in neighbours(4, None) for name in change}


def test_what_does_not_fit_on_chip_is_not_tried():
    assert {"num_stages": 3} not in neighbours(8192, None, GPU, "cuda", 227)
    assert {"num_stages": 3} in neighbours(8192, None, replace(GPU, queries=5), "cuda", 227)
    fits_in_164_kib = [{"queries": 5}, {"queries": 4}, {"queries": 0}, {"num_stages": 1}]
    assert neighbours(8192, None, GPU, "cuda", 164) == fits_in_164_kib


def test_draft_rows_keep_sharing_a_gather():
    assert {"queries": 1} in neighbours(4, None)
    assert {"queries": 1} not in neighbours(32, None)


def test_a_base_that_fails_still_has_neighbours():
    search = Search(attention_bucket(AttentionShape(24, 2), 4, 2051, None), NPU, "npu", 20)
    assert search.untried({})[0] == NPU
    assert search.untried({"cann": 1.0}, failed=[NPU]) == search.untried({})[1:]


def test_tiles_are_still_searched_while_the_row_path_leads():
    search = Search(attention_bucket(AttentionShape(24, 2), 4, 2051, None), NPU, "npu", 20)
    assert replace(NPU, segment=128) in search.untried({NPU: 2.0, replace(NPU, queries=0): 1.0})
