"""The text readers, on hand-buffer examples and on random input."""

import csv
import io
import json
import random

import pytest

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.logs import read_rows
from gradcast.logs.readers import blocks
from tests.logs.log_fixtures import (
    canonicalize_cell,
    get_error_message,
    read_column,
    read_periods,
    read_snapshot,
    write_text,
)


def read_csv_cells(tmp_path, separator, cells, **options):
    rows = "".join(
        f'1{separator}1{separator}"{cell}"{separator}"0,5"\n'
        if separator == ";"
        else f'1{separator}1{separator}"{cell}"{separator}1\n'
        for cell in cells
    )
    return read_column(
        write_text(tmp_path / "a.csv", separator.join(["time", "click", "a", "b\n"]) + rows), "a", **options
    )


@pytest.mark.parametrize(
    ("separator", "cells", "options", "expected"),
    [
        (";", ["1.234,5", "1.234", "-7", "n/a"], {}, ["1234.5", "1234", "-7", "n/a"]),
        (";", ["1 234", "12"], {}, ["1234", "12"]),
        (";", ["9.0", "1.234"], {}, ["9.0", "1.234"]),
        (";", ["39,68", "1,2,3"], {}, ["39,68", "1,2,3"]),
        (";", ["39,68"], {"multi": "a"}, ["39,68"]),
        (";", ["39,0"], {"id": "a"}, ["39.0"]),
        (",", ["1,234.5", "3"], {}, ["1234.5", "3"]),
        (",", ["39,68", "3", "4"], {}, ["39,68", "3", "4"]),
        (",", ["1,234"], {"decimal": "point"}, ["1234"]),
        ("\t", ["1,234"], {"decimal": "comma"}, ["1.234"]),
        ("\t", ["1,5"], {"quantity": "a"}, ["1.5"]),
    ],
)
def test_decimal_marks(separator, cells, options, expected, tmp_path):
    assert read_csv_cells(tmp_path, separator, cells, **options) == expected


def test_ambiguous_number_error_lists_options(tmp_path):
    with pytest.raises(InputError, match=r'row 2: column "a" is "1,234"; set --decimal point or --decimal comma'):
        read_csv_cells(tmp_path, ",", ["5", "1,234"])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("time,click,a\n7,1,0,x\n9,1,1,y\n", {}),
        ("time,click,a\n1,0,x,\n1,1,y,\n", {}),
        ('time, click, a\r1, 0, x\r1, 1, "y"\r', {}),
        ("1\t0\tx\n1\t1\ty\n", {"header": "time,click,a"}),
        ("time click a\n1 0 x\n1 1 y\n", {"separator": " "}),
    ],
)
def test_csv_dialects(content, options, tmp_path):
    (period,) = read_periods(write_text(tmp_path / "a.csv", content), **options)
    assert (period.labels.tolist(), period.columns.to_dict(as_series=False)) == ([0, 1], {"a": ["x", "y"]})


def test_json_preserves_ids_in_mixed_type_columns(tmp_path):
    cells = {"big": [2**53 + 1, 0.5], "huge": [10**40 + 1, 1], "mixed": ["007", 7], "some": [[1, "a"], "b"]}
    for name, values in cells.items():
        lines = "".join(json.dumps({"time": 1, "click": 1, "user": {name: value}}) + "\n" for value in values)
        expected = [["1", "a"], ["b"]] if name == "some" else canonicalize_cell(values)
        assert canonicalize_cell(read_column(write_text(tmp_path / "a.jsonl", lines), f"user.{name}")) == expected


@pytest.mark.parametrize("name", ["day_1.{}", "day_1.txt"])
@pytest.mark.parametrize(
    ("suffix", "content", "weights", "columns"),
    [
        (
            "vw",
            "1 2.5 'one|user 007 |item:2 a:0.25 b\n\n-1 |user 8 | x\n",
            [2.5, 1],
            {
                "user": [[("007", 1)], [("8", 1)]],
                "item": [[("a", 0.5), ("b", 2)], None],
                "features": [None, [("x", 1)]],
            },
        ),
        (
            "ffm",
            "1 0:7:1 3:8:0.5 3:9:1\n0\t0:5:1\n",
            None,
            {"field_0": [[("7", 1)], [("5", 1)]], "field_3": [[("8", 0.5), ("9", 1)], None]},
        ),
        (
            "svm",
            "+1 qid:4 3:1e-1 9:1 # note\n-1\n",
            None,
            {"qid": [[("4", 1)], None], "features": [[("3", 0.1), ("9", 1)], None]},
        ),
    ],
)
def test_sparse_formats(name, suffix, content, weights, columns, tmp_path):
    (period,) = read_snapshot(write_text(tmp_path / name.format(suffix), content), time=None)
    assert (period["labels"], period["weights"], period["columns"]) == ([1, 0], weights, columns)


def test_vowpal_wabbit_times_come_from_a_tag_or_a_namespace(tmp_path):
    path = write_text(tmp_path / "a.vw", "1 2024-01-01|day 3\n0 1 '2024-01-02 |day 5\n")
    assert [len(read_periods(path, time=time)) for time in ("vw tag", "day")] == [2, 3]


@pytest.mark.parametrize(
    ("name", "content"),
    [("1.vw", "1 |a b\n1 |a b:1c"), ("1.vw", "1 |a b\n1 a b"), ("1.ffm", "1 0:1:1\n1 2:1"), ("1.svm", "1 1:1\n1 2")],
)
def test_error_reports_invalid_sparse_row(name, content, tmp_path):
    assert "row 2: " in get_error_message(write_text(tmp_path / name, content), time=None)


def test_random_csv_round_trips_from_standard_library_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 61)
    rng = random.Random(0)
    for _ in range(100):
        rows = [["".join(rng.choices('ab,"\né', k=rng.randrange(4))) for _ in range(2)] + ["z"] for _ in range(8)]
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator=rng.choice(["\n", "\r\n"])).writerows([["x", "y", "last"], *rows])
        chunks = read_rows(write_text(tmp_path / "a.csv", buffer.getvalue()), Settings())
        assert [[cell or "" for cell in row] for table, _ in chunks for row in table.rows()] == rows


VALID_FILES = {
    "1.csv": 'time,click,a\n2024-01-01T10:00,1,"x,y"\n2024-01-02T10:00,0,3\n',
    "2.csv": "time;click;a\n13.01.2024;1;1,5\n14.01.2024;0;3\n",
    "1.jsonl": '{"time":20240101,"click":1,"a":[1,2]}\n{"time":20240102,"click":0,"b":{"c":1.5}}\n',
    "1.vw": "1 2 't|a:2 x:0.5 y |b z\n-1 |a x\n",
    "1.ffm": "1 0:1:1 1:2:0.5\n0 0:3:1\n",
    "1.svm": "1 qid:1 1:1 2:0.5\n0 3:1\n",
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_corrupt_text_is_read_or_raises_input_error(name, tmp_path):
    rng = random.Random(name)
    outcomes = set()
    for _ in range(120):
        content = bytearray(VALID_FILES[name].encode())
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(content))
            content[offset : offset + rng.choice([0, 1, 1, 5])] = rng.choices(
                b"\"',;:|{}[]#\n\r\t \0\xff-.019eX", k=rng.randrange(3)
            )
        (tmp_path / name).write_bytes(content)
        try:
            actual = read_periods(tmp_path / name, time="time" if "time" in VALID_FILES[name] else None)
            assert all(set(period.labels) <= {0, 1} and len(period.columns) == len(period) for period in actual)
            outcomes.add("read")
        except InputError as error:
            assert name in str(error)
            outcomes.add("rejected")
    assert outcomes == {"read", "rejected"}
