"""The same log in any input format gives the same periods."""

import functools
import http.server
import re
import threading
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from gradcast.logs import limits
from gradcast.logs.readers import arrow, blocks
from tests.logs.log_fixtures import get_error_message, open_log, read_periods, read_snapshot, write_text

OPTIONS = {"weight": "w", "group": "user", "time_feature": ["hour", "weekday"]}


def generate_log(seed, rows=150):
    rng = np.random.default_rng(seed)
    seconds = np.sort(rng.choice([0, 1, 2, 4, 13], rows) * 86_400 + rng.integers(0, 86_400, rows))

    def choose_values(*values):
        return [values[i] for i in rng.integers(0, len(values), rows)]

    return pl.DataFrame(
        {
            "time": [datetime(2024, 3, 1) + timedelta(seconds=int(s)) for s in seconds],
            "click": rng.integers(0, 2, rows),
            "user": choose_values(1, 20, 3000, -4, None),
            "code": choose_values("007", "7", "18446744073709551616123", "NA", None),
            "price": (rng.random(rows) * 2000).round(2),
            "title": choose_values('a "b"', "c, d; e", "two\nlines", "Zürich", "x|y", "1,2,3"),
            "w": choose_values(0.5, 1.0, 2.25),
        }
    )


def make_compressed_writer(suffix, codec):
    def write_table(table, directory):
        with pa.output_stream(directory / f"log.{suffix}", compression=codec) as file:
            file.write((table.write_ndjson() if "jsonl" in suffix else table.write_csv()).encode())
        return directory / f"log.{suffix}"

    return write_table


def make_polars_writer(name, method_name, **options):
    def write_table(table, directory):
        getattr(table, method_name)(directory / name, **options)
        return directory / name

    return write_table


def make_csv_text_writer(edit_text, **options):
    return lambda table, directory: write_text(directory / "log.csv", edit_text(table.write_csv(**options)))


def make_csv_column_writer(*expressions):
    return lambda table, directory: write_text(directory / "log.csv", table.with_columns(*expressions).write_csv())


def write_mixed_files(table, directory):
    table[:40].write_parquet(directory / "part_9.parquet")
    table[40:80].with_columns(pl.col("user").cast(pl.Float64)).write_parquet(directory / "part_10.parquet")
    table[80:120].select(reversed(table.columns)).rename(str.upper).write_csv(directory / "part_11.csv")
    table[120:].write_ndjson(directory / "part_12.jsonl")
    return str(directory / "part_*")


def make_pandas_writer(method_name):
    def write_table(table, directory):
        frame = table.to_pandas().set_axis(np.arange(len(table)) ** 2)
        getattr(frame, f"to_{method_name}")(directory / f"log.{method_name}")
        return directory / f"log.{method_name}"

    return write_table


def make_csv_header_writer(edit_text):
    return make_csv_text_writer(lambda csv: edit_text(csv.partition("\n")[0]) + "\n" + csv.partition("\n")[2])


TIME, CLICK = pl.col("time"), pl.col("click")
CONVERTERS = {
    "lazy": lambda table, _: table.lazy(),
    "pandas": lambda table, _: table.to_pandas(),
    "pandas with times as its index": lambda table, _: table.to_pandas().set_index("time"),
    "pandas objects": lambda table, _: table.to_pandas().astype({"user": object, "code": object}),
    "arrow": lambda table, _: table.to_arrow(),
    "dicts": lambda table, _: table.to_dicts(),
    "two tables": lambda table, _: [table[:70], table[70:].to_pandas()],
    "categories": lambda table, _: table.with_columns(pl.col("code", "title").cast(pl.Categorical)),
    "parquet": make_polars_writer("log.parquet", "write_parquet"),
    "parquet with no extension": make_polars_writer("000000_0", "write_parquet"),
    "feather": make_polars_writer("log.feather", "write_ipc", compression="zstd"),
    "arrow stream with no extension": make_polars_writer("data", "write_ipc_stream"),
    "parquet from pandas": make_pandas_writer("parquet"),
    "csv": make_polars_writer("log[1].csv", "write_csv"),
    "csv from pandas": make_pandas_writer("csv"),
    "tsv": make_polars_writer("log.tsv", "write_csv", separator="\t"),
    "pipe-separated": make_polars_writer("log.txt", "write_csv", separator="|"),
    "jsonl": make_polars_writer("log.jsonl", "write_ndjson"),
    "gzip": make_compressed_writer("csv.gz", "gzip"),
    "zstd": make_compressed_writer("jsonl.zst", "zstd"),
    "mixed files": write_mixed_files,
    "listed twice": lambda table, directory: [make_polars_writer("a.csv", "write_csv")(table, directory), directory],
    "german": make_csv_text_writer(str, separator=";", decimal_comma=True, include_bom=True, line_terminator="\r\n"),
    "all quoted": make_csv_text_writer(str, quote_style="always"),
    "title": make_csv_text_writer(lambda csv: "Clicks, March,,,,,\nsep=,\n\n" + csv),
    "blank rows": make_csv_text_writer(lambda csv: csv.replace("\n2024-03-03", "\n\n,,,,,,\n2024-03-03") + "\n\n"),
    "no last newline": make_csv_text_writer(str.rstrip),
    "files joined with cat": lambda table, directory: write_text(
        directory / "log.csv", table[:9].write_csv() + table[9:].write_csv()
    ),
    "padded upper-case names": make_csv_header_writer(lambda header: header.upper().replace(",", " , ")),
    "true and false": make_csv_column_writer(CLICK.cast(pl.Boolean)),
    "yes and no": make_csv_column_writer(CLICK.replace_strict({0: "No", 1: " YES"})),
    "minus one": make_csv_column_writer(CLICK * 2.0 - 1),
    "epoch seconds": make_csv_column_writer(TIME.dt.epoch("s")),
    "epoch milliseconds": make_csv_column_writer(TIME.dt.epoch("ms").cast(pl.Float64)),
    "epoch nanoseconds": make_csv_column_writer(TIME.dt.epoch("ns")),
    "offsets": make_csv_column_writer(TIME.dt.convert_time_zone("America/New_York").dt.to_string("%FT%T%:z")),
    "day first": make_csv_column_writer(TIME.dt.to_string("%d.%m.%Y %T")),
    "digits": make_csv_column_writer(TIME.dt.to_string("%Y%m%d%H%M%S")),
}


@pytest.fixture(params=["in memory", "in small chunks"])
def seed(request, monkeypatch):
    """Return a random seed, and run the test both in memory and with chunking and spilling."""
    if request.param == "in memory":
        return 0
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 3001)
    monkeypatch.setattr(arrow, "CHUNK_CELLS", 8 * 47)
    monkeypatch.setattr(limits, "MAX_BUFFER_BYTES", 0)
    return 1


@pytest.mark.parametrize("variant", CONVERTERS)
def test_every_format_gives_the_same_periods(variant, seed, tmp_path):
    table = generate_log(seed)
    assert read_snapshot(CONVERTERS[variant](table, tmp_path), **OPTIONS) == read_snapshot(table, **OPTIONS)


def test_hive_partitions_become_columns(seed, tmp_path):
    table = generate_log(seed)
    for (w,), part in table.group_by("w"):
        (tmp_path / f"w={w}").mkdir()
        part.drop("w").write_parquet(tmp_path / f"w={w}" / "part-0.parquet")
    write_text(tmp_path / "_SUCCESS", "")
    assert read_snapshot(tmp_path, **OPTIONS) == read_snapshot(table.sort("w", maintain_order=True), **OPTIONS)


@pytest.mark.parametrize("variant", ["csv", "parquet"])
@pytest.mark.parametrize("sorted_row_count", [0, 100, 150])
def test_rows_keep_input_order_and_indices_within_a_period(variant, sorted_row_count, seed, tmp_path):
    table = generate_log(seed)
    table = pl.concat(
        [table[:sorted_row_count], table.sample(150 - sorted_row_count, shuffle=True, seed=seed)]
    ).with_row_index("row")
    with open_log(CONVERTERS[variant](table, tmp_path)) as log:
        for _ in range(2):
            assert len(list(log.iter_periods())) == len(log) == 14
            for period in log.iter_periods():
                expected = table.filter(TIME.dt.date().cast(pl.Int64) == period.period_number)["row"].to_list()
                assert period.row_indices.tolist() == period.columns["row"].cast(int).to_list() == expected
                assert log.sources[0].row_counts[period.period_number] == len(expected)


@pytest.mark.parametrize("seed", ["in small chunks"], indirect=True)
def test_file_is_read_once(seed, tmp_path):
    table = generate_log(seed)
    path = write_text(tmp_path / "log.csv", table[:100].write_csv())
    with open_log(path) as log:
        path.unlink()
        assert [sum(map(len, log.iter_periods())) for _ in range(2)] == [100, 100]


def test_sample_is_identical_for_one_file_and_daily_files(seed, tmp_path):
    table = generate_log(seed, rows=600)
    combined = [
        period for period in read_snapshot(CONVERTERS["parquet"](table, tmp_path), sample=0.1) if period["labels"]
    ]
    days = [read_snapshot(day, sample=0.1)[0] for _, day in table.group_by(TIME.dt.date(), maintain_order=True)]
    assert combined == days
    assert sum(len(day["labels"]) for day in days) == pytest.approx(60, abs=6)


def test_column_persists_after_its_first_period():
    days = [{"time": f"2024-01-0{day}", "click": 1} | extra for day, extra in enumerate(({}, {"a": 5}, {}), 1)]
    actual = read_periods([pl.DataFrame([day]) for day in days])
    assert [period.columns.to_dict(as_series=False) for period in actual] == [{}, {"a": [5]}, {"a": [None]}]
    assert actual[0].columns.height == 1


class RangeRequestHandler(http.server.SimpleHTTPRequestHandler):
    """Serves byte ranges of files, as object stores do."""

    def do_GET(self):
        content = Path(self.translate_path(self.path)).read_bytes()
        start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
        end = min(end, len(content) - 1)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{end}/{len(content)}")
        self.send_header("Content-Length", str(end - start + 1))
        self.end_headers()
        self.wfile.write(content[start : end + 1])


def test_urls_are_read_through_polars(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    table = generate_log(0)
    CONVERTERS["gzip"](table, tmp_path)
    table[:50].write_parquet(tmp_path / "a.parquet")
    table[50:].write_parquet(tmp_path / "b.parquet")
    handler = functools.partial(RangeRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        try:
            assert read_snapshot(f"{root}/log.csv.gz") == read_snapshot(table)
            assert "absent.csv" in get_error_message(f"{root}/absent.csv")
        finally:
            server.shutdown()
    for pattern in ("", "*.parquet", "*.csv.gz"):
        assert read_snapshot(f"{tmp_path.as_uri()}/{pattern}") == read_snapshot(table)
