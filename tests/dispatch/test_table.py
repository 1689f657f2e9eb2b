import json
import logging
from itertools import product
from pathlib import Path

import msgspec
import pytest

from triton_qsa.core.attention.op import BLOCK_OP, TOKEN_OP, AttentionShape, attention_bucket
from triton_qsa.core.machine import SOCS_910, Stack
from triton_qsa.core.op import Bucket
from triton_qsa.core.sizes import SHIPPED_SHAPES
from triton_qsa.dispatch import lookup, table
from tune.chip.rates import SOCS

FORMAT_1 = Path(__file__).parent / "format_1.json"  # Every later release must open this, whole.
STACK = Stack("Ascend910_9362", "9.0.0", "3.6.0.post4")
BUCKET = attention_bucket(AttentionShape(24, 2), 8000, 2051, 16_000)


def first_source(folder, stack=STACK):
    return next(lookup.suggestions(BUCKET, stack, folder)).source


def test_format_1_opens_whole_and_is_written_back_the_same(tmp_path):
    opened = table.read(FORMAT_1)
    assert json.loads(msgspec.json.encode(opened)) == json.loads(FORMAT_1.read_bytes())
    table.write(tmp_path / "again.json", opened)
    assert (tmp_path / "again.json").read_bytes() == FORMAT_1.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_saved_by_an_editor_is_the_same_table(tmp_path, encoding):
    text = json.dumps(json.loads(FORMAT_1.read_bytes()), sort_keys=True, indent="\t", ensure_ascii=False)
    (tmp_path / "edited.json").write_bytes(text.replace("\n", "\r\n").replace(": 2.0", ": 2").encode(encoding))
    assert table.read(tmp_path / "edited.json") == table.read(FORMAT_1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2, "extra": 0', "it has format 2, and this triton-qsa reads format 1"),
        ('"format": 1,', "", "missing required field `format`"),
        ("\n]}", "", "Expecting"),
        ('"segment": 256', '"segment": 300', "Invalid enum value 300 - at `$.entries[0].winner.config.segment`"),
        ('"segment": 256', '"Segment": 256', "unknown field `Segment`"),
        ('"queries": 10', '"queries": 11', "11 queries of 12 heads are over the 128 rows"),
        ('"max_share": 0.9', '"max_share": NaN', "max_share"),
        ('"staged": true', '"staged": false', "only the staged kernel"),
        ('"unit_flag": true', '"unit_flag": "1; touch x"', "Expected `bool | null`, got `str`"),
        ('"unit_flag": true', '"bisheng_options": "-o x"', "unknown field `bisheng_options`"),
        ('"unit_flag": true', '"num_warps": 4', "doesn't take num_warps"),
        ('"backend": "cann"', '"backend": "os.system"', "must be one of ('triton', 'gbsa', 'cann', 'torch')"),
        ('"backend": "cann"', '"backend": "triton"', '"triton" needs a config'),
        ('"rows": 4,', '"rows": 8192,', "it is for the same calls as `$.entries[0]`"),
        ('"cann": "9.0.0"', '"cann": "9.1.0"', "was made for Ascend910_9362 with CANN 9.1.0"),
    ],
)
def test_a_bad_table_gets_one_warning_and_the_shipped_one_serves(tmp_path, caplog, old, new, cause):
    path = lookup.user_path(STACK, tmp_path)
    damaged = FORMAT_1.read_text("utf-8").replace(old, new).encode()
    path.write_bytes(damaged)
    for _ in range(2):
        assert first_source(tmp_path).startswith("shipped table Ascend910_9362-triton3.6.json, modelled")
    ((_, level, warning),) = caplog.record_tuples
    assert (level, str(path) in warning, cause in warning) == (logging.WARNING, True, True), warning
    with pytest.raises(table.TableError):
        lookup.store(STACK, tmp_path, [])
    assert path.read_bytes() == damaged


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\x00\x01", b"[" * 100_000])
def test_a_file_that_is_no_table_is_named(tmp_path, content):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(table.TableError, match=r"bad\.json is not a usable tuning table"):
        table.read(tmp_path / "bad.json")


def test_a_writer_that_dies_leaves_the_old_table(tmp_path, monkeypatch):
    path = lookup.user_path(STACK, tmp_path)
    path.write_bytes(FORMAT_1.read_bytes())
    monkeypatch.setattr("os.fsync", lambda _: [][0])
    with pytest.raises(IndexError):
        lookup.store(STACK, tmp_path, [table.Entry.of(BUCKET, basis="measured", winner=None)])
    assert path.read_bytes() == FORMAT_1.read_bytes()


@pytest.mark.parametrize(
    ("call", "rows"),
    [
        ((AttentionShape(24, 2), 100_000, 2051, 10**6), 8192),
        ((AttentionShape(24, 2), 513, 2054, 64), 8192),
        ((AttentionShape(24, 2), 1, 8195, 64), 4),
        ((AttentionShape(24, 2), 256, 2051, 16_000), None),
        ((AttentionShape(24, 2), 8000, 67, 16_000), None),
        ((AttentionShape(24, 2), 4, 2051, None), None),
        ((AttentionShape(24, 2, 256, "float16"), 8000, 2051, 16_000), None),
        ((AttentionShape(24, 1), 8000, 2051, 16_000), None),
    ],
)
def test_an_entry_speaks_for_calls_near_it_and_no_others(call, rows):
    entry = table.read(FORMAT_1).nearest(attention_bucket(*call))
    assert (entry and entry.rows) == rows


def test_a_bucket_holds_the_sizes_in_powers_of_two():
    assert attention_bucket(AttentionShape(3, 1), 257, 2051, 16_385) == Bucket(
        BLOCK_OP, AttentionShape(3, 1), 512, 2048, 32_768
    )
    assert attention_bucket(AttentionShape(3, 1), 0, 0, None) == Bucket(TOKEN_OP, AttentionShape(3, 1), 1, 16, 0)


@pytest.mark.parametrize(
    "stack",
    [
        *(Stack(soc, "9.1.0", triton) for soc, triton in product([*SOCS, *lookup.SIBLINGS], ["3.2.2", "3.6.0.post4"])),
        *(Stack(soc, "9.3.0", "3.6.0.post4") for soc in ("Ascend950PR_9579", "Ascend950DT_9591")),
        Stack("NVIDIA H100 80GB HBM3", None, "3.7.1"),
    ],
    ids=str,
)
def test_a_shipped_table_covers_every_shipped_shape(stack):
    shipped = lookup.shipped_table(stack)
    buckets = [
        bucket for heads in SHIPPED_SHAPES for bucket in AttentionShape(*heads).buckets() if bucket.width == 2048
    ]
    assert all(shipped.nearest(bucket).winner.config for bucket in buckets)
    assert {entry.basis for entry in shipped.entries} == {
        "modelled" if stack.device.startswith(SOCS_910) else "untuned"
    }


def test_each_distinct_table_is_shipped_once_and_a_soc_shares_only_that_of_its_like():
    tables = [table.read(path).entries for path in lookup.SHIPPED.iterdir()]
    assert len(set(tables)) == len(tables)
    assert all(SOCS[soc].cube_cores == SOCS[own].cube_cores for soc, own in lookup.SIBLINGS.items() if soc in SOCS)
