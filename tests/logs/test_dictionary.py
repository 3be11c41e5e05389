"""Dictionary-encoded columns hold exactly the rows of plain ones, and give the same fingerprints, ids and models."""

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.errors import InputError
from gradcast.features import vocabulary
from gradcast.features.row_hashing import argsort_hashes
from gradcast.logs import Log, dictionary, limits, threads
from gradcast.logs.dictionary import DictionaryColumn, DictionaryTable
from gradcast.logs.readers import blocks
from gradcast.logs.threads import prefetch_map
from gradcast.persistence.state_file import read_state, write_state
from gradcast.store.journal import PeriodRecord

LONG_PREFIX = "a string that is too long for its view "
VALUES = {
    "short": pl.Series(["a", None, "", "a\0", "007", "7", "twelve bytes", "twelve bytez", "é"]),
    "long": pl.Series([f"{LONG_PREFIX}{index}" for index in range(700)]),
    "^int.*$": pl.Series([0, None, -1, 2**63 - 1, -(2**63)]),
    "unsigned": pl.Series([2**64 - 1, 0, None], dtype=pl.UInt64),
    "narrow": pl.Series([1, -3], dtype=pl.Int8),
    "null": pl.Series([None], dtype=pl.String),
    "float": pl.Series([0.5, None]),
}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    return pl.DataFrame({name: values[rng.integers(0, len(values), 9000)] for name, values in VALUES.items()})


def test_encoding_is_lossless_and_counts_the_rows(frame):
    table = DictionaryTable.encode(frame[3:])
    assert table.decode().equals(frame[3:])
    assert [name for name, column in table.columns.items() if column.codes is None] == ["float"]
    for name in ("short", "long", "unsigned"):
        assert table.columns[name].values.equals(frame[3:][name].unique(maintain_order=True))
        assert table.columns[name].counts.tolist() == np.bincount(table.columns[name].codes).tolist()


@pytest.mark.parametrize(("distinct_count", "width"), [(256, 1), (257, 2), (65_536, 2), (65_537, 4)])
def test_codes_are_as_narrow_as_possible(distinct_count, width):
    series = pl.Series(np.arange(distinct_count).repeat(10 if distinct_count < 1000 else 2))
    column = DictionaryColumn.concatenate([DictionaryColumn.encode(series)] * 2)
    assert column.codes.itemsize == width
    assert column.decode().equals(pl.concat([series, series]))


def test_unique_values_stay_plain():
    assert DictionaryColumn.encode(pl.int_range(20_000, eager=True)).codes is None


def test_concatenation_drops_unused_values_and_reconciles_schemas(frame):
    table = DictionaryTable.encode(frame)
    other = DictionaryTable.encode(pl.DataFrame({"narrow": ["x"] * 3000}))
    joined = DictionaryTable.concatenate([table.select_rows(slice(5, 50)), other]).decode()
    assert joined["narrow"].to_list() == [*frame["narrow"][5:50].cast(pl.String), *["x"] * 3000]
    assert joined["long"].to_list() == [*frame["long"][5:50], *[None] * 3000]
    joined = DictionaryTable.concatenate([table.select_rows(np.array([8, 2])), table])
    assert joined.decode().equals(pl.concat([frame[[8, 2]], frame]))
    assert joined.columns["long"].counts.min() > 0


def test_state_round_trips_and_invalid_codes_are_refused(frame, tmp_path):
    write_state(DictionaryTable.encode(frame).state_dict(), tmp_path / "rows")
    state = read_state(tmp_path / "rows")
    restored = DictionaryTable.from_state_dict(state, len(frame)).decode()
    assert restored.equals(frame) and restored.schema == frame.schema
    state["dictionaries"][0]["codes"] = np.full(len(frame), 200, np.uint8)
    with pytest.raises(InputError, match='column "short" has invalid codes'):
        DictionaryTable.from_state_dict(state, len(frame))


@pytest.mark.parametrize("options", [{}, {"min_count": 3}, {"label_delay": 1}])
def test_dictionaries_change_no_fingerprint_profile_or_prediction(options, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    log = gradcast.simulate(periods=4, rows=700)
    counts = rng.integers(0, 90, len(log)) + 25 * log["label"].to_numpy()
    log = log.with_columns(
        count=counts,
        price=pl.Series(rng.choice(["1.5", "2.25", "unknown", "3.75", "", " 9.5"], len(log))),
        tags=pl.Series(rng.choice(["a|b", "b|c|d", "e"], len(log))),
        outlier=pl.Series(rng.choice(["1", "2", "0.5", "1.5", "2.5"], len(log), p=[0.49, 0.48, 0.01, 0.01, 0.01])),
        late=pl.when(pl.int_range(pl.len()) % 50 > 0, pl.int_range(pl.len()) > 700).then(pl.col("site")),
    )
    log.write_csv(path := tmp_path / "log.csv")
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(limits, "MAX_BUFFER_BYTES", 30_000)
    learners = []
    for min_rows in (10**9, 1):
        monkeypatch.setattr(dictionary, "MIN_ENCODED_ROWS", min_rows)
        learner = gradcast.Learner(time="time", label="label", policy="iu", model="fm", lr=0.1, **options)
        learner.update(path).save(tmp_path / str(min_rows))
        learners.append(gradcast.Learner.load(tmp_path / str(min_rows)))
    plain, encoded = learners
    assert encoded.journal == plain.journal
    for expected, actual in zip(plain.journal, encoded.journal, strict=True):
        assert actual.profile.to_bytes() == expected.profile.to_bytes()
    assert encoded.predict(path).tolist() == plain.predict(path).tolist()


def test_argsort_hashes_sorts():
    hashes = np.random.default_rng(0).integers(0, 2**64, 120_000, np.uint64)
    assert argsort_hashes(hashes).tolist() == np.argsort(hashes).tolist()


@pytest.mark.parametrize("thread_count", [1, 2])
def test_prefetch_map_raises_after_the_earlier_results(thread_count):
    def generate_items():
        yield from range(5)
        raise KeyError

    results = []
    with pytest.raises(KeyError):
        results.extend(prefetch_map(str, generate_items(), thread_count))
    assert results == list("01234")


def test_slices_change_no_list_or_fingerprint(monkeypatch):
    log = gradcast.simulate(periods=1, rows=50).with_columns(vector=pl.format("[{}.5, 1e-3]", pl.int_range(50)))
    records = []
    for slice_rows in (7, 1000):
        monkeypatch.setattr(threads, "_SLICE_ROWS", slice_rows)
        with Log(log, gradcast.Settings(time="time", label="label")) as opened:
            records.append(PeriodRecord.from_period(next(opened.iter_periods())))
    assert records[0] == records[1]


@pytest.mark.parametrize("use_thread", [False, True])
def test_background_error_reaches_the_caller(use_thread):
    with pytest.raises(ZeroDivisionError), threads.run_in_background(lambda: 1 / 0, use_thread):
        pass


def test_vocabulary_table_is_filled_by_several_threads(monkeypatch):
    monkeypatch.setattr(vocabulary, "_MIN_IDS_PER_THREAD", 1)
    original, restored = vocabulary.Vocabulary(1), vocabulary.Vocabulary(1)
    tokens, salt = np.arange(50_000, dtype=np.uint64), np.uint64(1)
    ids, _ = original.add_tokens(tokens, salt, 0, 0)
    restored.load_state_dict(original.state_dict())
    assert restored.lookup_tokens(tokens, [(salt, 0)]).tolist() == ids.tolist()
