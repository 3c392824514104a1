"""Rows as JSONL and Parquet files, read back by the standard library and pyarrow."""

import json
import math

import pyarrow.parquet as pq
import pytest

from rollswarm.node.errors import NodeError
from rollswarm.node.report import table_file
from rollswarm.node.report.table_file import check_table_path, write_rows


def read_rows(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_rows_come_back_with_null_for_what_is_not_finite(tmp_path, suffix):
    path = tmp_path / "new" / f"rows{suffix}"
    rows = [
        {"text": "五\u2028\n\x1b", "reward": math.nan, "turns": ({"role": "user"},)},
        {"text": "half \ud83d", "reward": 0.1, "turns": []},
    ]
    assert write_rows(path, iter(rows)) == 2
    assert read_rows(path) == [
        {"text": "五\u2028\n\x1b", "reward": None, "turns": [{"role": "user"}]},
        {"text": "half \ufffd", "reward": 0.1, "turns": []},
    ]


@pytest.mark.parametrize("row_group_bytes", [1, 1000])
def test_a_late_row_may_add_a_parquet_column_or_widen_its_type(tmp_path, monkeypatch, row_group_bytes):
    monkeypatch.setattr(table_file, "ROW_GROUP_BYTES", row_group_bytes)
    path = tmp_path / "rows.parquet"
    rows = [
        {"score": 1, "list": [], "mixed": "a", "flag": True, "empty": {}},
        {"score": 0.5, "list": [2], "mixed": [1], "flag": 2.5, "late": "b"},
    ]
    write_rows(path, rows)
    assert pq.ParquetFile(path).num_row_groups == (2 if row_group_bytes == 1 else 1)
    assert read_rows(path) == [
        {"score": 1.0, "list": [], "mixed": "a", "flag": "true", "empty": "{}", "late": None},
        {"score": 0.5, "list": [2], "mixed": "[1]", "flag": "2.5", "empty": None, "late": "b"},
    ]


@pytest.mark.parametrize("row_group_bytes", [1, 1000])
def test_an_integer_that_no_float_holds_makes_a_column_of_floats_text(tmp_path, monkeypatch, row_group_bytes):
    monkeypatch.setattr(table_file, "ROW_GROUP_BYTES", row_group_bytes)
    write_rows(tmp_path / "rows.parquet", [{"answer": 2**53 + 1}, {"answer": 0.5}])
    assert read_rows(tmp_path / "rows.parquet") == [{"answer": "9007199254740993"}, {"answer": "0.5"}]


@pytest.mark.parametrize("row_group_bytes", [1, 1000])
def test_a_boolean_after_a_float_does_not_become_a_number(tmp_path, monkeypatch, row_group_bytes):
    monkeypatch.setattr(table_file, "ROW_GROUP_BYTES", row_group_bytes)
    rows = [
        {"plain": 1.5, "nested": {"a": [0.5]}, "apart": {"a": 0.5, "b": True}},
        {"plain": True, "nested": {"a": [False]}, "apart": {"a": 2, "b": False}},
    ]
    write_rows(tmp_path / "rows.parquet", rows)
    assert read_rows(tmp_path / "rows.parquet") == [
        {"plain": "1.5", "nested": '{"a": [0.5]}', "apart": {"a": 0.5, "b": True}},
        {"plain": "true", "nested": '{"a": [false]}', "apart": {"a": 2.0, "b": False}},
    ]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_failure_among_the_rows_leaves_no_file(tmp_path, suffix):
    def rows():
        yield {"step": 1}
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_rows(tmp_path / f"rows{suffix}", rows())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [("rows.csv", "must end in .jsonl or"), ("old.jsonl", "exists"), ("old.jsonl/a.jsonl", "not a folder")],
)
def test_a_path_that_cannot_be_written_is_refused(tmp_path, name, message):
    (tmp_path / "old.jsonl").write_text("kept")
    with pytest.raises(NodeError, match=message):
        check_table_path(tmp_path / name)
    with pytest.raises(NodeError, match=message):
        write_rows(tmp_path / name, [{"step": 1}])
    assert (tmp_path / "old.jsonl").read_text() == "kept"
