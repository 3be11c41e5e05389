"""Invalid input raises one error that gives its location and a remedy."""

import gzip

import polars as pl
import pytest

from gradcast.config import Settings
from gradcast.errors import InputError
from tests.logs.log_fixtures import get_error_message, read_column, read_periods, write_text

VALID_CSV = "time,click,a\n2024-01-01,1,1\n2024-01-02,0,0.5\n"


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ("2024-01-03,maybe,1", {}, 'label "click" is "maybe"; expected 0/1'),
        ("2024-01-03,,1", {}, 'label "click" is empty'),
        ("2024-01-03,2,1", {}, 'label "click" is "2"'),
        ("2024-01-03,-1,1", {}, 'label "click" is "-1"; earlier negatives are 0'),
        ("2024-02-30,1,1", {}, 'time "time" is "2024-02-30"'),
        ("1970-01-01,1,1", {}, 'time "time" is "1970-01-01"; that is 54 years from the rest'),
        ("9999-12-31,1,1", {}, 'time "time" is "9999-12-31"'),
        ("2024-01-03,1", {}, 'expected 3 columns, found 2 in "2024-01-03,1"'),
        ("2024-01-03,1,1,1", {}, 'expected 3 columns, found 4 in "2024-01-03,1,1,1"'),
        ('2024-01-03,1,"open\n2024-01-03,1,1', {}, "a quote is unmatched"),
        ('2024-01-03,1,"open\n2024-01-03,1,"x"\n2024-01-03,1,y"', {}, "a quote is unmatched"),
        ("2024-01-03,1,-2", {"weight": "a"}, 'weight "a" is "-2"'),
        ("2024-01-03,1,inf", {"weight": "a"}, 'weight "a" is "inf"'),
        ("2024-01-03,1,nan", {"baseline": "a"}, 'baseline "a" is "nan"; expected a number from 0 to 1'),
        pytest.param("2024-01-03,1," + "x" * 100_001, {}, 'column "a" is "xxx', id="huge cell"),
    ],
)
def test_error_reports_first_invalid_row(row, options, expected, tmp_path):
    path = write_text(tmp_path / "clicks.csv", f"{VALID_CSV}{row}\n")
    assert get_error_message(path, **options).startswith(f"{path}, row 3: {expected}")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv.gz", gzip.compress(VALID_CSV.encode() * 99)[:-9], "check that it is not truncated"),
        ("a.parquet", b"PAR1 and no more", "check that it is not truncated"),
        ("a.csv", VALID_CSV.replace("0.5", "é").encode("cp1252"), "--encoding"),
        ("a.csv", VALID_CSV.encode("utf-16"), "--encoding"),
        ("a.csv", b"", "no rows"),
        ("a.csv", b"time,click\n", "no rows"),
        ("a.csv", b"time,clicks\n2024-01-01,1\n", 'no column "click" for --label. Did you mean "clicks"?'),
        ("a.csv", b"time,click,A,a\n2024-01-01,1,2,3\n", "differ only in case"),
        ("a.csv", b"time,click,a,a\n2024-01-01,1,2,3\n", '"a" twice'),
        ("a.jsonl", b'{"time": 1, "click": 1}\n{"time": 2,\n', "row 2"),
        ("a.jsonl", b'{"time": 1, "click": 1, "a": [[1]]}\n', "--ignore"),
        ("a.xlsx", b"PK", "save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_reports_invalid_file(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content)
    message = get_error_message(tmp_path / name)
    assert message.startswith(str(tmp_path / name))
    assert expected in message


def test_missing_input_is_rejected(tmp_path):
    assert "no such file" in get_error_message(tmp_path / "*.csv")
    assert "no data files" in get_error_message(tmp_path)
    assert "no data was given" in get_error_message([])
    assert "not int" in get_error_message(3)


def test_input_above_limits_is_rejected():
    row = {"time": "2024-01-01", "click": 1}
    assert "the limit is 2,000" in get_error_message([row | {f"c{i}": i for i in range(2000)}])
    assert "10,000 values" in get_error_message([row | {"a": list(range(10_001))}])
    assert "longer --period" in get_error_message([row, row | {"time": "2024-12-01"}], period="1m")
    assert 'row 1: time "time" is "90000"' in get_error_message([row | {"time": number} for number in (90_000, 1, 2)])


@pytest.mark.parametrize(
    "options",
    [
        {"period": "0d"},
        {"timezone": "Mars"},
        {"separator": ",,"},
        {"encoding": "hex"},
        {"time_format": "dd"},
        {"time": "a", "label": "A"},
    ],
)
def test_invalid_settings_are_rejected(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Settings.resolve(**options)


def test_encoding_option_reads_utf16(tmp_path):
    (tmp_path / "a.csv").write_bytes(VALID_CSV.replace("0.5", "é").encode("utf-16"))
    assert read_column(tmp_path / "a.csv", "a", encoding="utf-16") == ["1", "é"]


def test_negative_rate_scales_weights_of_negatives():
    table = pl.DataFrame({"time": 1, "click": [1, 0], "w": [2.0, 3.0], "p": [0.25, 0.5]})
    assert read_periods(table)[0].sample_weights is None
    (period,) = read_periods(table, weight="w", negative_rate=0.1, baseline="p")
    assert period.sample_weights.tolist() == [2, 30]
    assert period.baseline.tolist() == [0.25, 0.5]
    assert period.columns.columns == []
