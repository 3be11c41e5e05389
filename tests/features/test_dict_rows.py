"""Dicts have the same encoding with and without a table."""

import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradcast
from gradcast.features.dict_rows import get_dict_encoder
from gradcast.logs import read_rows
from gradcast.sparse import BAG_FLAG

WORDS = ["a", "b", "news", "a long identifier", "é", "F", "M", "007", "1e3", "1.5", "2024-03-01", "t"]
UNUSUAL_TEXT = [
    *(
        "",
        " ",
        "null",
        "NaN",
        "N/A",
        "true",
        "FALSE",
        "f",
        " a ",
        " 2",
        "2.0",
        "2.",
        "-3",
        "-0",
        "0",
        "+2",
        "00",
        "inf",
    ),
    *(
        "$2",
        "5%",
        "1,000",
        "1.0e1",
        "[a]",
        "[1, 2]",
        "a|b",
        "a,b;1",
        "|",
        "a||",
        "a| ",
        "a^b",
        "a b",
        "a\0",
        "12:00:00",
    ),
    *("2024-03-01T00:00:00", "9007199254740993", "99999999999999999999", "123456789012"),
]
SCALARS = st.one_of(
    st.integers(-2, 40),
    st.sampled_from(WORDS),
    st.sampled_from([None, True, False, 2.0, -0.0, 1e16, np.nan, 2**53 + 1, 2**63 - 1, 2**63, -(2**63), 1 - 2**63]),
    st.sampled_from(UNUSUAL_TEXT),
    st.floats(),
    st.text("019.-e at|", max_size=10),
)
CELLS = SCALARS | st.lists(st.integers(0, 3) | st.sampled_from(WORDS) | SCALARS, max_size=3)
ROW = {"user": 2, "word": "news", "sex": "F", "flag": True, "price": 1.5, "count": 7, "tags": "a|b", "topics": ["a", 1]}


@pytest.fixture(scope="module")
def learner():
    learner = gradcast.Learner(
        label="label", period="file", policy="iu", model="fm", lr=0.1, multi="topics", min_count=1
    )
    rng = np.random.default_rng(0)
    for period in range(2):
        counts = rng.integers(0, 400, 1500).tolist()
        rows = [
            {"user": i % 9, "word": WORDS[i % 12], "sex": "FM"[i % 2], "flag": i % 3 == 0, "price": rng.random() * 30}
            | {
                "count": count,
                "tags": f"{WORDS[i % 12]}|{i % 4}",
                "topics": [WORDS[i % 11]],
                "label": rng.random() < count / 450,
            }
            | ({"later": i % 5, "later price": rng.random(), "vector": rng.normal(size=3).tolist()} if period else {})
            for i, count in enumerate(counts)
        ]
        learner.update(rows)
    learner.encoder.row_lookup.cell_counter.start_counting()
    return learner


def list_cells(rows):
    """Return each cell as a list of (id, weight), which does not depend on how the bags are numbered."""
    offsets, ids, weights = (array.tolist() for array in rows.bags)
    bags = [list(zip(ids[start:stop], weights[start:stop], strict=True)) for start, stop in pairwise(offsets)]
    return [[bags[i - int(BAG_FLAG)] if i >= BAG_FLAG else [(i, 1)] for i in row] for row in rows.feature_ids.tolist()]


def encode_dicts(learner, data):
    return get_dict_encoder(learner.encoder, learner.settings).encode_rows(data, frozenset())


def assert_paths_agree(learner, rows, data):
    encoder, counts = learner.encoder, learner.encoder.row_lookup.cell_counter.counts
    counts.fill(0)
    if (encoded := encode_dicts(learner, data)) is None:
        assert not counts.any()
        return
    actual_counts = encoder.row_lookup.cell_counter.get_column_counts()
    counts.fill(0)
    reader_settings = learner.settings.replace(learned_kinds=encoder.column_kinds)
    ((_, columns),) = read_rows(rows, reader_settings, set(encoder.columns))
    expected = encoder.lookup_rows(columns, len(rows))
    assert list_cells(encoded.rows) == list_cells(expected)
    np.testing.assert_array_equal(encoded.rows.dense_features, expected.dense_features)
    assert actual_counts == encoder.row_lookup.cell_counter.get_column_counts()


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([*ROW, "later", "later price", "vector", "unused"]), st.lists(CELLS, min_size=1, max_size=2))
def test_both_paths_agree(learner, name, cells):
    rows = [ROW | {name: cell} for cell in cells]
    assert_paths_agree(learner, rows, rows)
    assert_paths_agree(learner, rows, {key: [row[key] for row in rows] for key in rows[0]})


def test_plain_rows_need_no_table(learner):
    assert any(field.imputer for field in learner.encoder.fields)
    assert {field.column for field in learner.encoder.fields if field.bin_count} == {"price", "count", "later price"}
    rows = [ROW, dict(reversed(ROW.items())), {"user": 99, "Later": 3, "count": "12", "tags": [], "unused": [[]]}, {}]
    assert encode_dicts(learner, rows)
    assert_paths_agree(learner, rows, rows)


class Text(str):
    __slots__ = ()


@pytest.mark.parametrize(
    "row",
    [
        *({"user": cell} for cell in ("\ud800", "x" * 100_001, Text("2"), np.int64(2), b"2", 2**70, {"id": 2})),
        *({"tags": "a|" * 10_001}, {"tags": [["a"]]}, {"unused": {"id": 2}}, {"USER": 2}, {1: 2}, [1], None),
    ],
    ids=range(14),
)
def test_unusual_rows_are_left_to_the_table_path(learner, row):
    assert encode_dicts(learner, [ROW, row]) is None


def test_reference_counts_do_not_change(learner):
    rows = [ROW | {"word": "".join(["a long ", "word"]), "user": 10**12 + len(ROW)}]
    objects = [rows, rows[0], rows[0]["word"], rows[0]["user"], rows[0]["topics"]]
    encode_dicts(learner, rows)
    before = list(map(sys.getrefcount, objects))
    encode_dicts(learner, rows)
    assert list(map(sys.getrefcount, objects)) == before


@pytest.mark.parametrize("cell", [[0.5, -2, 1e300], [np.nan, np.inf, 0.0], None, np.array([1, 2, 3], np.float32)])
def test_vectors_need_no_table(learner, cell):
    rows = [ROW | {"vector": cell}, ROW | {"vector": cell if isinstance(cell, np.ndarray) else [0.1, 0.2, 0.3]}]
    for data in (rows, {key: [row[key] for row in rows] for key in rows[0]}):
        assert encode_dicts(learner, data)
        assert_paths_agree(learner, rows, data)


def test_a_row_is_not_affected_by_the_previous_one(learner):
    for row in (ROW, dict.fromkeys(ROW), ROW | {"tags": "a"}, ROW | {"price": "$2"}, dict.fromkeys(ROW)):
        assert_paths_agree(learner, [row], [row])
