"""The Criteo presets read copies of the data that have a header."""

import polars as pl
import pytest

from gradcast.config.log import CRITEO_HEADER
from tests.logs.log_fixtures import read_snapshot, write_text

ROW = ["1", *map(str, range(13)), *(f"a{index:07x}" for index in range(26))]
SHORT_NAMES = [*(f"I{number}" for number in range(1, 14)), *(f"C{number}" for number in range(1, 27))]
OPTIONS = {"preset": "criteo-kaggle", "time": None, "label": "label", "split": 1}


@pytest.mark.parametrize(
    "header", [["Label", *SHORT_NAMES], ["target", *SHORT_NAMES], CRITEO_HEADER, [f"_c{index}" for index in range(40)]]
)
def test_header_gives_the_same_columns_as_no_header(header, tmp_path):
    expected = read_snapshot(write_text(tmp_path / "train.txt", "\t".join(ROW)), **OPTIONS)
    table = pl.DataFrame([ROW], schema=list(header), orient="row")
    table.write_csv(tmp_path / "train.csv")
    assert read_snapshot(tmp_path / "train.csv", **OPTIONS) == read_snapshot(table, **OPTIONS) == expected
