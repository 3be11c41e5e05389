"""Which files of a directory or glob are read, and what their paths add to the rows."""

import gzip
from datetime import datetime, timedelta

import pytest

from gradcast.config import Settings
from gradcast.logs import read_rows
from tests.logs.log_fixtures import get_error_message, open_log, read_column, read_periods, write_text


def format_rows(*items):
    return "time,click,item\n" + "".join(f"2024-03-01,1,{item}\n" for item in items)


@pytest.mark.parametrize("pattern", ["", "**/*", "**"])
def test_non_data_files_are_skipped(pattern, tmp_path):
    names = "log.csv.bak log.csv~ log.csv.tmp log.csv.bak2.gz #log.csv# ~$log.csv new.csv.crdownload a.csv._COPYING_"
    names += " _temporary/0/part-0.csv .staging/log.csv out.tmp/log.csv LICENSE Licence.txt LICENSE-MIT readme.md"
    for name in names.split():
        write_text(tmp_path / name, format_rows("stale"))
    kept = [
        "license.csv",
        "license=pro/a.csv",
        "licensed.txt",
        "licenses/a.csv",
        "log.csv",
        "log.csv.1",
        "readme_ab.csv",
    ]
    for name in kept:
        write_text(tmp_path / name, format_rows(name))
    assert sorted(read_column(str(tmp_path / pattern), "item")) == kept


@pytest.mark.parametrize("pattern", ["_staging/log.csv.bak", "_staging/*.bak", "*/*.bak"])
def test_excluded_names_are_read_on_request(pattern, tmp_path):
    write_text(tmp_path / "_staging/log.csv.bak", format_rows("a"))
    write_text(tmp_path / "kept/log.csv.bak", format_rows("a"))
    assert read_column(str(tmp_path / pattern), "item") == ["a"]


def test_shell_expansion_skips_job_artifacts(tmp_path):
    paths = [write_text(tmp_path / name, format_rows(name)) for name in ("a.csv", "_temporary/0/b.csv")]
    assert read_column(paths, "item") == ["a.csv"]


@pytest.mark.parametrize("name", ["log.csv.gz", "log (1).csv", "log - Copy.csv", "log_old.csv", "backup/log.csv"])
def test_related_files_are_compared_by_content(name, tmp_path):
    def write_related_file(*items):
        path = write_text(tmp_path / name, format_rows(*items))
        if name.endswith(".gz"):
            path.write_bytes(gzip.compress(path.read_bytes()))

    write_text(tmp_path / "log.csv", format_rows(*"abcd"))
    for items, expected in [("abcd", "abcd"), ("ab", "abcd"), ("abcde", "abcde"), ("wxyz", "abcdwxyz")]:
        write_related_file(*items)
        assert "".join(sorted(read_column(tmp_path, "item"))) == expected
    write_related_file(*"abxd")
    assert "versions of the same rows" in get_error_message(tmp_path)


def test_copy_in_another_format_is_read_once(tmp_path):
    ((table, _),) = read_rows(write_text(tmp_path / "log.csv", format_rows("1.50", 2)), Settings())
    table.cast({"click": int, "item": float}).write_parquet(tmp_path / "log.parquet")
    assert open_log(tmp_path).row_count == 2


def test_ancestor_partition_is_a_column_only_if_it_varies_or_is_named(tmp_path):
    root = tmp_path / "env=prod/logs"
    paths = [write_text(root / f"country={country}/a.csv", format_rows(country)) for country in ("DE", "US")]

    def list_columns(data, **options):
        return read_periods(data, **options)[0].columns.columns

    for data in (root, str(root / "*/*.csv"), paths, paths[0].parent):
        assert list_columns(data) == ["item", "country"]
    assert list_columns(paths[0]) == ["item"]
    assert list_columns(paths[0], learned_kinds={"env": "id"}) == ["item", "env"]
    assert list_columns(paths[0], id="country") == ["item", "country"]


@pytest.mark.parametrize("layout", ["dt=2024-03-01", "year=2024/month=3/day=1/hour=0", "ds=20240302"])
def test_partition_that_repeats_the_time_is_not_a_feature(layout, tmp_path):
    write_text(tmp_path / layout / "a.csv", format_rows("a"))
    assert read_periods(tmp_path)[0].columns.columns == ["item"]


def test_unrelated_date_partition_is_a_feature(tmp_path):
    write_text(tmp_path / "cohort=2021-01-01/a.csv", format_rows("a"))
    assert read_periods(tmp_path)[0].columns.columns == ["item", "cohort"]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("year=%Y/month=%m/day=%d/part-0.csv", {}),
        ("year=%Y/month=%m/day=%d/part-0.csv", {"time": "day"}),
        ("y=%Y/m=%m/d=%d/events_1.csv", {}),
        ("month=%Y-%m/day=%d/000000_0.csv", {}),
        ("%Y/%m/%d/clicks.csv", {}),
        ("%Y/%m/%d.csv", {}),
        ("%Y-%m/day_%d.csv", {}),
        ("%Y-%m-%d/events_1.csv", {}),
        ("%Y/%m/%d/%H/part-0.csv", {}),
        ("%Y/%m/%d/%H/part-0.csv", {"period": "1h"}),
        ("year=%Y/month=%m/day=%d/hour=%H/part-0.csv", {"period": "1h"}),
        ("dt=%Y-%m-%d/hr=%H/part-0.csv", {"period": "1h"}),
        ("dt=%Y-%m-%d/hr=%H/part-0.csv", {}),
        ("%Y-%m-%d/%H.csv", {"period": "1h"}),
    ],
)
def test_nested_partitions_give_the_time(layout, options, tmp_path):
    times = [datetime(2023, 12, 1, 5), datetime(2024, 1, 1, 23), datetime(2024, 2, 1, 0), datetime(2024, 2, 13, 7)]
    paths = [write_text(tmp_path / time.strftime(layout), "click,item\n1,a\n") for time in times]
    options = {"time": None} | options
    expected = [(time - datetime(1970, 1, 1)) // timedelta(hours=1 if "period" in options else 24) for time in times]
    log = open_log(tmp_path, **options)
    assert [min(source.row_counts) for source in log.sources] == expected
    assert next(log.iter_periods()).columns.columns == ["item"]
    assert type(log)(paths[-1], log.settings).first_period_number == expected[-1]


def test_month_partitions_give_monthly_periods(tmp_path):
    for layout in ("year=2023/month=12", "year=2024/month=1"):
        write_text(tmp_path / layout / "part-0.csv", "click,item\n1,a\n")
    log = open_log(tmp_path, time=None)
    assert (log.settings.period, len(log)) == ("1mo", 2)


def test_partitions_without_a_year_are_refused(tmp_path):
    for month in (3, 4):
        write_text(tmp_path / f"month={month}/day=1/part-0.csv", "click,item\n1,a\n")
    assert "would both be period 1" in get_error_message(tmp_path, time=None)


def test_control_characters_in_names_are_escaped(tmp_path):
    message = get_error_message(write_text(tmp_path / "a\x1b[2J.csv", "time,\x1b[0m\x9b\n2024-03-01,1\n"))
    assert message.isprintable()
