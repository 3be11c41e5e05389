from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.daily.gate import check_period
from gradcast.logs import Calendar, RawPeriod
from gradcast.store.journal import PeriodRecord, append_record, journal_from_table, journal_to_table

DAY = 9  # the first day after the history


def create_period(day, row_count=1000):
    rng = np.random.default_rng(day)
    columns = {
        "user": rng.zipf(1.2, row_count) % 50_000,
        "item": [f"item {index}" for index in 10 * day + rng.integers(0, 100, row_count)],  # 10% churn a day
        "device": rng.choice(["ios", "android", "web"], row_count),
        "price": rng.lognormal(0.02 * day, 1, row_count).round(2),
        "seconds": rng.integers(1, 600, row_count),
    }
    return replace(
        RawPeriod.empty(day).with_columns(pl.DataFrame(columns)),
        labels=(rng.random(row_count) < 0.2).astype(np.float32),
        sample_weights=rng.uniform(1, 3, row_count).astype(np.float32),
        period_fraction=rng.random(row_count, np.float32),
    )


def take_rows(raw, indices):
    arrays = {name: getattr(raw, name)[indices] for name in ("labels", "sample_weights", "period_fraction")}
    return replace(raw.with_columns(raw.columns[indices]), **arrays)


def change_columns(raw, **expressions):
    return raw.with_columns(raw.columns.with_columns(**expressions))


def build_journal(periods, journal=()):
    journal = list(journal)
    for raw in periods:
        append_record(journal, PeriodRecord.from_period(raw), raw)
    return journal


def check_next_period(history, raw, ignored=()):
    *journal, record = build_journal([raw], history)
    return check_period(record, journal, Calendar(gradcast.Settings(period="1d")), {*record.columns} - {*ignored}, None)


@pytest.fixture(scope="module")
def history():
    return journal_from_table(journal_to_table(build_journal(map(create_period, range(DAY)))))


FAULTS = {
    "doubled": ("duplicates", lambda raw: take_rows(raw, np.arange(2000) % 1000)),
    "partly duplicated": ("duplicates", lambda raw: take_rows(raw, np.arange(1250) % 1000)),
    "tenfold": ("rows", lambda raw: create_period(DAY, 10_000)),
    "redated": (
        "duplicates",
        lambda raw: replace(create_period(DAY - 3), period_number=DAY, period_fraction=raw.period_fraction),
    ),
    "weights doubled": ("weights", lambda raw: replace(raw, sample_weights=2 * raw.sample_weights)),
    "weights normalized": ("weights", lambda raw: replace(raw, sample_weights=raw.sample_weights / 2000)),
    "ids hashed": ("user", lambda raw: change_columns(raw, user=pl.col("user").hash() % 50_000 + 50_000)),
    "ids in upper case": ("item", lambda raw: change_columns(raw, item=pl.col("item").str.to_uppercase())),
    "categories renamed": ("device", lambda raw: change_columns(raw, device=pl.col("device").str.to_uppercase())),
    "default id": ("user", lambda raw: change_columns(raw, user=-1)),
    "one category": ("device", lambda raw: change_columns(raw, device=pl.lit("web"))),
    "cents": ("price", lambda raw: change_columns(raw, price=(pl.col("price") * 100).cast(pl.Int64))),
    "minutes": ("seconds", lambda raw: change_columns(raw, seconds=pl.col("seconds") / 60)),
}
VALID_CHANGES = {
    "none": lambda raw: raw,
    "sale": lambda raw: change_columns(create_period(DAY, 4000), price=pl.col("price") / 2),
    "holiday": lambda raw: create_period(DAY, 400),
    "ids as text": lambda raw: change_columns(raw, user=pl.col("user").cast(pl.String)),
    "new users": lambda raw: change_columns(
        create_period(DAY, 3000), user=pl.col("user") + pl.int_range(3000) // 1000 * 10**6
    ),
    "after a gap": lambda raw: create_period(DAY + 30),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_stopped(history, fault):
    expected, corrupt = FAULTS[fault]
    failure = check_next_period(history, corrupt(create_period(DAY)))
    assert failure.check == expected or (failure.check == "column" and f'"{expected}"' in failure.message)


@pytest.mark.parametrize("change", VALID_CHANGES)
def test_valid_change_passes(history, change):
    assert check_next_period(history, VALID_CHANGES[change](create_period(DAY))) is None


def test_column_that_the_model_does_not_use_passes(history):
    assert check_next_period(history, change_columns(create_period(DAY), user=0), ignored=["user"]) is None


@pytest.mark.parametrize("fault", ["doubled", "weights doubled", "ids in upper case", "default id", "cents"])
def test_permanent_change_passes_once_accepted(history, fault):
    corrupt = FAULTS[fault][1]
    journal = build_journal([corrupt(create_period(DAY))], history)
    journal[-1] = replace(journal[-1], override="accepted")
    assert check_next_period(journal, corrupt(create_period(DAY + 1))) is None


def test_log_with_few_distinct_rows():
    def create_coarse_period(day, row_count=1000):
        raw = create_period(day, row_count)
        columns = raw.columns.select("device", slot=pl.col("seconds") % 6)
        return replace(
            raw.with_columns(columns), sample_weights=np.ones_like(raw.labels), period_fraction=0 * raw.labels
        )

    journal = build_journal(map(create_coarse_period, range(DAY)))
    assert check_next_period(journal, create_coarse_period(DAY, 3000)) is None
    tripled = take_rows(create_coarse_period(DAY), np.arange(3000) % 1000)
    for raw in (tripled, replace(create_coarse_period(DAY - 1), period_number=DAY)):
        assert check_next_period(journal, raw).check == "duplicates"


def test_column_statistics():
    def create_rows(day, items, prices):
        return create_period(day, 4).with_columns(pl.DataFrame({"item": items, "price": prices}))

    first = create_rows(0, ["a", "a", "b", "b"], [0.5, 1.5, 2.5, 3.5])
    journal = build_journal([first, create_rows(1, ["a", "c", None, None], [4.5, 5.5, 6.5, 7.5])])
    assert journal[0].column_statistics == {"item": (0, None, None), "price": (0, None, None)}
    statistics = journal[1].column_statistics
    assert (statistics["item"].missing_share, statistics["item"].drift) == (0.5, 0)  # two rows are no evidence
    assert statistics["price"] == (0, None, 1)


def test_sketch_is_independent_of_row_order_and_dtype():
    raw = create_period(0, 5000)
    as_text = change_columns(take_rows(raw, np.arange(5000)[::-1]), user=pl.col("user").cast(pl.String))
    assert PeriodRecord.from_period(as_text).sketch.to_bytes() == PeriodRecord.from_period(raw).sketch.to_bytes()


def test_only_the_latest_records_keep_their_sketch():
    journal = build_journal(create_period(day, 20) for day in range(17))
    assert [record.sketch is not None for record in journal] == [False] * 3 + [True] * 14
    assert all(record.profile for record in journal)


def test_record_without_a_sketch_gets_the_same_profile(history):
    raw, journal = create_period(DAY), history.copy()
    append_record(journal, replace(PeriodRecord.from_period(raw), sketch=None), raw)
    assert journal[-1].profile.to_bytes() == build_journal([raw], history)[-1].profile.to_bytes()
