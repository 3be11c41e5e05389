import logging
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest

from gradcast import Settings
from gradcast.logs import Log, read_rows
from gradcast.logs.values.screening import screen_strings

NOON = 1_709_294_400  # 2024-03-01 12:00 UTC


def read_values(data, settings=None, name="x"):
    return [cell for _, features in read_rows(data, settings or Settings()) for cell in features[name].to_list()]


def convert_cells(cells, **options):
    return read_values([{"x": cell} for cell in cells], Settings(**options))


def read_log(data, settings=None, **options):
    """Return the values of "x" in each period, and the settings with the inferred formats."""
    with Log(data, settings or Settings(time="time", label="label", **options)) as log:
        return [period.columns["x"].to_list() for period in log.iter_periods()], log.settings


def create_log(*periods):
    return [
        {"time": date(2024, 3, day), "label": 0, "x": cell} for day, cells in enumerate(periods, 1) for cell in cells
    ]


def write_csv(path, cells, separator=";", day=1):
    table = pl.DataFrame({"x": cells}).with_columns(time=date(2024, 3, day), label=0)
    table.write_csv(path, separator=separator)
    return path


CANONICAL_TEXT = {
    "2024-03-01 12:00:00": str(NOON),
    "2024-03-01T12:00:00.123456789": str(NOON),
    "2024-03-01T12:00Z": str(NOON),
    "2024-03-01 17:30:00+05:30": str(NOON),
    "2024-03-01T07:00:00.000-0500": str(NOON),
    "2024-03-01 13:00:00+01": str(NOON),
    "2024-03-01 12:00:00 UTC": str(NOON),
    "2024/03/01": str(NOON - 12 * 3600),
    "1.3.2024 12:00": str(NOON),
    "1 Mar 2024 12:00:00": str(NOON),
    "Mar 1, 2024, 12:00 PM": str(NOON),
    "2/29/2024 12:00 AM": str(NOON - 36 * 3600),
    "29/02/2024": str(NOON - 36 * 3600),
    "1969-12-31 23:59:59.5": "-1",
    "12:30:00.000000000": "45000",
    "12:30:00": "45000",
    "0:01:30": "90",
    "PT90S": "90",
    "-P1DT1.5S": "-86401.5",
    "0 days 00:01:30": "90",
    "-1 days +23:59:59": "-1",
    "t": "true",
    "F": "false",
    "$12.30": "12.3",
    "-$1,234.50": "-1234.5",
    "($5)": "-5",
    "$1,234": "1234",
    "12,34 €": "12.34",
    "1.234\u00a0€": "1234",
    "R$ 1.234,5": "1234.5",
    "₹1,23,456": "123456",
    "CHF 1'234.5": "1234.5",
    "12.5 USD": "12.5",
    "5%": "0.05",
    "1.234%": "0.01234",
    "12,5 %": "0.125",
    "\u22123": "-3",
    "1.5e+18": "1500000000000000000",
    "1E+18": "1000000000000000000",
    "1.0E-5": "0.00001",
}
UNCHANGED_TEXT = [
    "12e45678",
    "007",
    "1.10",
    "2024-13-45",
    "01/03/2024",
    "10.1.2.3",
    "39,68",
    "5 kg",
    "$",
    "P",
    "PS",
    "x",
    '{"a": 1}',
    "(0, 10]",
]


def test_text_has_the_same_canonical_form_alone_and_in_a_batch():
    expected = CANONICAL_TEXT | dict(zip(UNCHANGED_TEXT, UNCHANGED_TEXT, strict=True))
    assert dict(zip(expected, convert_cells(expected), strict=True)) == expected
    assert {cell: convert_cells([cell])[0] for cell in expected} == expected


def test_plain_ids_and_numbers_are_not_flagged():
    cells = ["68fd1e64", "12345e10", "0", "-1", "12.5", "", None, "user_12", "550e8400-e29b-41d4-a716-446655440000"]
    assert not screen_strings(pl.Series(cells)).any()


def test_screening_rejects_other_arrow_types():
    with pytest.raises(TypeError, match="string_view"):
        screen_strings(pl.Series([1, 2]))


def test_datetimes_without_a_zone_are_in_the_timezone_of_the_log():
    local = datetime(2024, 3, 1, 7)
    cells = [local, local.replace(tzinfo=ZoneInfo("America/New_York")), datetime(2024, 3, 1, 12, tzinfo=UTC)]
    cells += [str(local), pd.Timestamp(local), np.datetime64(local, "ns"), pd.Timestamp("2024-03-01 17:30+05:30")]
    assert convert_cells(cells, timezone="America/New_York") == [str(NOON)] * len(cells)
    for cell in cells:
        assert int(convert_cells([cell, None], timezone="America/New_York")[0]) == NOON
    assert convert_cells([date(2024, 3, 1)], timezone="America/New_York") == [NOON - 7 * 3600]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('["a", "b c"]', ["a", "b c"]),
        ("['a', \"it's\", None]", ["a", "it's", None]),
        ('["caf\\u00e9", "\\"x\\""]', ["café", '"x"']),
        ('{a,"b c",New York}', ["a", "b c", "New York"]),
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[a, b]", ["a", "b"]),
        ("('a',)", ["a"]),
        ("[1, 9007199254740993]", ["1", "9007199254740993"]),
        ('["1.10", "1.1"]', ["1.10", "1.1"]),
        ("[0.5, 1, -2e-07]", [0.5, 1.0, -2e-7]),
        ("[ 0.5  1.  -2. ]", [0.5, 1.0, -2.0]),
        ("{0.5,1}", [0.5, 1.0]),
        ("{1,2}", ["1", "2"]),
        ([0.5, 1], [0.5, 1.0]),
        (np.array([0.5, 1]), [0.5, 1.0]),
        ("[]", []),
    ],
)
def test_list_is_parsed(cell, expected):
    assert convert_cells([cell, None]) == [expected, None]


def test_list_text_among_lists_is_parsed():
    assert convert_cells([["a"], '["b", "c"]', "d"]) == [["a"], ["b", "c"], ["d"]]


@pytest.mark.parametrize(("outlier", "expected"), [([], None), ("[]", ""), ([1, 2], "1|2"), ("[deleted]", "deleted")])
def test_one_list_does_not_make_a_list_column(outlier, expected):
    assert convert_cells([outlier] + ["2.5"] * 30) == [expected] + ["2.5"] * 30


def test_declared_id_keeps_its_units():
    assert convert_cells(["$5", "€5", "5%"], id="x") == ["$5", "€5", "5%"]


def test_format_1_models_get_the_values_as_they_are():
    cells = [*CANONICAL_TEXT, "[1, 2]"]
    assert convert_cells(cells, canonical_values=False) == cells


@pytest.mark.parametrize(
    ("first_cell", "expected"), [("13/01/2024", "1704153600"), ("01/13/2024", "1706745600"), ("1/1/2024", "02/01/2024")]
)
def test_first_period_decides_the_order_of_day_and_month(first_cell, expected):
    periods, settings = read_log(create_log([first_cell], ["02/01/2024", "31/01/2024", "01/31/2024"]))
    assert periods[1][0] == expected
    assert read_values([{"x": "02/01/2024"}], settings) == [expected]


def test_first_period_decides_whether_t_and_f_are_booleans():
    periods, settings = read_log(create_log(["t", "f", "1", "x"], ["t"] * 100))
    assert periods == [["t", "f", "1", "x"], ["t"] * 100]
    assert read_values([{"x": "t"}], settings) == ["t"]
    periods, _ = read_log(create_log(["t", "f", "\\N"], ["t", "x"]))
    assert periods == [["true", "false", "\\N"], ["true", "x"]]


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["a^b c", "d"], {}, ["a|b c", "d"]),
        (["a b", "c"], {}, ["a|b", "c"]),
        (["New York|Boston", "Los Angeles"], {}, ["New York|Boston", "Los Angeles"]),
        (["a::b c"], {"multi_separator": "::"}, ["a|b c"]),
    ],
)
def test_multi_separator_is_the_same_in_training_and_scoring(cells, options, expected):
    periods, settings = read_log(create_log(cells), multi="x", **options)
    assert periods == [expected]
    assert [read_values([{"x": cell}], settings)[0] for cell in cells] == expected


@pytest.mark.parametrize(
    ("training_cells", "cell", "separator", "expected"),
    [
        (["12,5"], "1.234", ";", "1234"),
        (["12,5"], "1,234", "\t", "1.234"),
        (["12,5"], "1.234", ",", "1.234"),
        (["12,5"] * 30 + ["no, thanks"], "1.234", ";", "1234"),
        (["€12,50"], "€1.234", ";", "1234"),
        (["1,234.5"], "1,234", ";", "1234"),
        (["1,234.5"], "1,234", ",", "1234"),
        (["3,14,15"], "39,68", ";", "39,68"),
    ],
)
def test_decimal_mark_of_training_applies_to_later_files(tmp_path, training_cells, cell, separator, expected):
    _, settings = read_log(write_csv(tmp_path / "first.csv", training_cells))
    later_path = write_csv(tmp_path / "later.csv", [cell], separator, day=2)
    assert read_values(later_path, settings) == [expected]
    assert read_log(later_path, settings)[0] == [[expected]]


def test_scoring_records_no_format(tmp_path):
    settings = Settings()
    assert read_values(write_csv(tmp_path / "rows.csv", ["12,5"]), settings) == ["12.5"]
    assert settings.column_formats == {}


@pytest.mark.parametrize(("cells", "warning_count"), [([1e18, 2e18], 1), (["1.23457E+18"], 1), ([1e15, 2.0], 0)])
def test_float_ids_that_lost_precision_are_named_once(caplog, cells, warning_count):
    with caplog.at_level(logging.WARNING, "gradcast"):
        _, settings = read_log(create_log(cells))
        read_log(create_log(cells), settings)
    assert caplog.text.count('Column "x" holds integers as floats') == warning_count


@pytest.mark.parametrize("cell", ["$5", "[1, 2]", ["a"], {"y": 1}, date(2024, 3, 1), b"\x01"])
def test_column_name_is_not_a_regex(cell):
    (_, expected), (_, actual) = (next(read_rows([{name: cell}], Settings())) for name in ("x", "^x.*$"))
    assert actual.rows() == expected.rows()


@pytest.mark.parametrize("cells", [["5%", "t", "5%|a"], [["5%"], ["t"], ["5%", "a"]]])
def test_lone_value_is_read_alike_before_and_after_its_column_is_learned_as_multi_valued(cells):
    expected = ["0.05", "true", "5%|a"]
    for options in ({}, {"learned_kinds": {"x": "multi"}}):
        converted = convert_cells(cells, **options)
        assert [cell if isinstance(cell, str) else "|".join(cell) for cell in converted] == expected
    assert convert_cells(cells, multi="x") == cells
