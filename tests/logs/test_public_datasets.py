"""Public datasets are read in their published formats."""

import gzip
from importlib.resources import files
from pathlib import Path

import polars as pl
import pytest

from gradcast.config import Settings
from gradcast.logs import Log
from tests.logs.log_fixtures import read_snapshot

SAMPLE_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"


def get_sample_path(name):
    if name == "flights.parquet":
        return Path(str(files("gradcast") / "data" / name))
    if not (SAMPLE_DIRECTORY / name).exists():
        pytest.skip(f"{name} may not be redistributed, and is not in {SAMPLE_DIRECTORY}")
    return SAMPLE_DIRECTORY / name


@pytest.mark.parametrize(
    ("name", "options", "row_count", "first_period", "period_count", "field_count"),
    [
        ("flights.parquet", {"time": "date", "label": "late"}, 327_346, "2013-01-01", 365, 6),
        ("kuairand.parquet", {"time": "date", "label": "click"}, 228_329, "2022-04-25", 14, 12),
        ("movietweetings.parquet", {"time": "time", "label": "liked"}, 100_000, "2013-02-28", 186, 4),
        ("globo.parquet", {"time": "time", "label": "click", "period": "4h"}, 500_000, "2017-10-01T00", 96, 7),
        ("avazu_first_hour.csv.gz", {"preset": "avazu"}, 2_000, "2014-10-21", 1, 22),
        ("avazu_ten_days.csv.gz", {"time": "hour", "label": "click"}, 10_000, "2014-10-21", 10, 22),
        ("criteo_kaggle.tsv.gz", {"preset": "criteo-kaggle"}, 10_000, "0", 7, 39),
    ],
)
def test_dataset_has_expected_shape(name, options, row_count, first_period, period_count, field_count):
    with Log(get_sample_path(name), Settings.resolve(**options)) as log:
        assert (log.row_count, len(log)) == (row_count, period_count)
        assert log.calendar.format_period(log.first_period_number).startswith(first_period)
        assert {period.columns.width for period in log.iter_periods()} == {field_count}
        assert sum(map(len, log.iter_periods())) == row_count


def test_comma_separated_tags_are_preserved_with_decimal_commas(tmp_path):
    table = pl.read_parquet(get_sample_path("kuairand.parquet")).gather_every(50)
    table.write_csv(tmp_path / "plain.csv")
    table.write_csv(tmp_path / "german.csv", separator=";", decimal_comma=True)
    assert read_snapshot(tmp_path / "german.csv", time="date") == read_snapshot(tmp_path / "plain.csv", time="date")


def test_both_releases_of_criteo_1tb_give_the_same_rows(tmp_path):
    settings = Settings.resolve(preset="criteo-1tb")
    for day in range(2):
        rows = "".join(f"{i % 2}\t" + f"{i + day}\t" * 13 + "\t".join(["05db9164"] * 26) + "\n" for i in range(100))
        (tmp_path / f"day_{day}.gz").write_bytes(gzip.compress(rows.encode()))
        table = pl.read_csv(rows.encode(), separator="\t", has_header=False, new_columns=settings.header)
        table.write_parquet(tmp_path / "release" / f"day=2015-02-1{day}" / "part-0.parquet", mkdir=True)
    text, parquet = (
        [
            (period["labels"], period["columns"])
            for period in read_snapshot(data, time=None, label=None, preset="criteo-1tb")
        ]
        for data in (tmp_path / "*.gz", tmp_path / "release")
    )
    assert text == parquet
    assert [len(labels) for labels, _ in text] == pytest.approx([10, 10], abs=1)
