"""Columns → tokens."""

from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcast import InputError
from gradcast.features.string_hashing import MISSING_TOKEN, tokenize_strings
from gradcast.features.tokenizer import tokenize_column


def get_tokens(values, kind="id", dtype=None, use_paper_buckets=False):
    return tokenize_column(pl.Series("x", values, dtype), kind, use_paper_buckets).tokens.tolist()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(-(2**62), 2**100))
def test_integer_has_the_same_token_in_every_dtype(number):
    variants = [get_tokens([f" {number}.0 "]), get_tokens([number], dtype=pl.Int128), get_tokens([Decimal(number)])]
    variants += [get_tokens([number])] if number < 2**63 else []
    variants += [get_tokens([float(number)]), get_tokens([float(number), 0.5])[:1]] if abs(number) < 2**53 else []
    assert all(variant == get_tokens([str(number)]) for variant in variants)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text("01.-e|aé\x00 ", max_size=24), min_size=1, max_size=5))
def test_token_is_independent_of_other_rows(strings):
    assert get_tokens(strings) == [get_tokens([text])[0] for text in strings]


def test_distinct_values_have_distinct_tokens():
    strings = [
        "7",
        "007",
        "-7",
        "7.5",
        "7e0",
        "1e3",
        "1000",
        "NA",
        "na",
        "a",
        "A",
        str(2**64 + 7),
        str(2**64 + 8),
        None,
    ]
    assert len(set(get_tokens(strings))) == len(strings)


def test_missing_values_and_booleans_are_normalized():
    assert {
        *get_tokens([None, "", " ", "NaN", "NULL", "N/A"]),
        *get_tokens([None, np.nan]),
        get_tokens([None, 1])[0],
    } == {MISSING_TOKEN}
    assert get_tokens(["TRUE", "false"]) == get_tokens([True, False])


def test_numeric_values_have_four_buckets_per_octave():
    numbers = [8.0, 9.9, 10.0, 15.9, 16.0, -8.0, 0.0, 1e300, float("inf")]
    buckets = get_tokens(numbers, "quantity")
    assert [bucket - buckets[0] for bucket in buckets[:5]] == [0, 0, 1, 3, 4]
    assert len(set(buckets)) == 7
    assert get_tokens([str(number) for number in numbers], "quantity") == buckets
    assert get_tokens(["unknown", None], "quantity") == get_tokens(["unknown", None])


def test_paper_buckets_use_the_squared_logarithm_above_two():
    buckets = get_tokens([3, 4, 100, 108, 109, 0, 1, 2], "quantity", use_paper_buckets=True)
    assert [bucket - buckets[0] + 1 for bucket in buckets[:5]] == [1, 1, 21, 21, 22]
    assert len(set(buckets)) == 6


def test_delimited_string_is_tokenized_like_a_list():
    delimited = tokenize_column(pl.Series(["a|b", "c", None, ""]), "multi", False)
    as_lists = tokenize_column(pl.Series([["a", "b"], ["c"], None, []]), "id", False)
    assert delimited.tokens.tolist() == as_lists.tokens.tolist() == get_tokens(["a", "b", "c", None, None])
    np.testing.assert_allclose(delimited.per_sample_weights, [0.5**0.5, 0.5**0.5, 1, 1, 1], rtol=1e-6)
    with pytest.raises(InputError, match="10,001 values"):
        tokenize_column(pl.Series(["a|" * 10_001]), "multi", False)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("0123456789", max_size=9) | st.text("019/:az{|.-é \0", max_size=15), min_size=1))
def test_short_string_fast_path_matches_the_general_path(strings):
    actual, actual_counts = tokenize_strings(pl.Series(strings))
    expected, expected_counts = tokenize_strings(pl.Series([text + " " * 13 for text in strings]))
    assert actual.tolist() == expected.tolist()
    assert actual_counts.tolist() == expected_counts.tolist()


def test_strings_are_tokenized_across_chunks_slices_and_nulls():
    cells = [f"{'long ' * (row % 5)}w{row}" for row in range(9000)]
    column = pl.Series(cells)
    is_valid = np.arange(9000) % 3 > 0
    masked = pl.select(pl.when(pl.Series(is_valid)).then(column)).to_series()
    chunked = pl.concat([masked[3:4001], masked[4001:]], rechunk=False)
    expected = np.where(is_valid, np.array([get_tokens([cell])[0] for cell in cells], np.uint64), MISSING_TOKEN)
    assert tokenize_strings(chunked)[0].tolist() == expected[3:].tolist()
