"""A model scores, and goes on learning from, files and values that are written differently from its log."""

import json
import logging
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.export import to_onnx
from tests.export.onnx_runner import run_onnx

OPTIONS = {"time": "time", "label": "label", "model": "fm", "policy": "iu", "lr": 0.1, "threads": 1}
ROW_COUNT = 200


def create_day(index):
    rng = np.random.default_rng(index)
    trips = rng.integers(0, 3000, ROW_COUNT)
    columns = {
        "trips": trips,
        "surge": rng.uniform(1, 3, ROW_COUNT).round(3),
        "fare": rng.lognormal(6, 1, ROW_COUNT).round(2),
        "member": rng.random(ROW_COUNT) < 0.5,
        "signup": [datetime(2024, 1, 1) - timedelta(seconds=int(age)) for age in rng.integers(10**8, size=ROW_COUNT)],
        "label": rng.random(ROW_COUNT) < trips / 3000,
    }
    return pl.DataFrame(columns).with_columns(time=date(2024, 3, 1 + index))


def write_csv(table, path, mark, separator):
    """Write the numbers with this decimal mark, and with thousands separators."""
    translation = str.maketrans(",.", ".,") if mark == "comma" else {}
    cells = {name: [f"{value:,}".translate(translation) for value in table[name]] for name in ("trips", "surge")}
    cells["fare"] = [f"{value:,.2f} €".translate(translation) for value in table["fare"]]
    table.with_columns(pl.Series(name, values) for name, values in cells.items()).write_csv(path, separator=separator)
    return path


@pytest.fixture(scope="module")
def learners(tmp_path_factory):
    log, directory = pl.concat([create_day(0), create_day(1)]), tmp_path_factory.mktemp("logs")
    sources = {mark: write_csv(log, directory / f"{mark}.csv", mark, ";") for mark in ("comma", "point")}
    return {name: gradcast.Learner(**OPTIONS).update(data) for name, data in (sources | {"table": log}).items()}


@pytest.mark.parametrize("training", ["table", "comma", "point"])
@pytest.mark.parametrize("mark", ["comma", "point"])
@pytest.mark.parametrize("separator", [";", ","])
def test_decimal_mark_is_that_of_the_file(learners, training, mark, separator, tmp_path):
    table = create_day(2)
    ambiguous_row = table.head(1).with_columns(trips=2855, surge=1.862)
    for rows in (table, ambiguous_row):
        actual = learners[training].predict(write_csv(rows, tmp_path / "rows.csv", mark, separator))
        np.testing.assert_allclose(actual, learners["table"].predict(rows), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"decimal": "comma"}])
def test_thousands_dots_are_learned_as_integers(learners, options, tmp_path, caplog):
    caplog.set_level(logging.INFO, "gradcast")
    learner = gradcast.Learner(**OPTIONS, **options)
    for index in range(2):
        learner.update(write_csv(create_day(index), tmp_path / f"{index}.csv", "comma", ";"))
    np.testing.assert_allclose(learner.predict(create_day(2)), learners["table"].predict(create_day(2)), atol=1e-6)
    assert caplog.text.count("decimal commas") == (0 if options else 1)


@pytest.mark.parametrize(
    "expression",
    [
        *(pl.col("signup").dt.epoch(unit) for unit in ("s", "ms", "us", "ns")),
        pl.col("signup").dt.epoch("ms").cast(pl.String),
        pl.col("signup").dt.epoch("ms").cast(pl.Float64),
        pl.col("member").replace_strict({True: "Yes", False: "no"}),
        pl.col("member").replace_strict({True: "Y", False: "N"}),
    ],
)
def test_epoch_units_and_boolean_words_score_the_same(learners, expression):
    table = create_day(2).with_columns(pl.col("signup").dt.epoch("s")).drop("time")
    variant = table.with_columns(create_day(2).select(expression))
    for learner in (learners["table"], learners["comma"]):
        np.testing.assert_array_equal(learner.predict(variant.lazy()), learner.predict(table.lazy()))
        np.testing.assert_allclose(learner.predict(variant.to_dicts()), learner.predict(table), atol=1e-6)


def test_boolean_words_train_the_same_model(learners):
    log = pl.concat([create_day(0), create_day(1)])
    learner = gradcast.Learner(**OPTIONS).update(
        log.with_columns(pl.col("member").replace_strict([1, 0], ["yes", "no"]))
    )
    np.testing.assert_array_equal(learner.predict(create_day(2)), learners["table"].predict(create_day(2)))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (pl.col("fare") * 100, 'The values of "fare" in the first 200 rows are around'),
        (pl.col("surge") / 100, 'The values of "surge"'),
        (pl.col("fare") * 1.5, None),
        (pl.col("member").replace_strict({True: "ja", False: "nein"}), 'Every value of "member"'),
    ],
)
def test_changed_unit_or_spelling_logs_one_warning(expression, expected, caplog):
    learner = gradcast.Learner(**OPTIONS).update([create_day(0), create_day(1)])
    for _ in range(2):
        learner.predict(create_day(2).with_columns(expression))
    assert [message.startswith(expected) for message in caplog.messages] == ([True] if expected else [])


def learn_column(cells, **options):
    log = pl.DataFrame({"x": cells}).with_columns(time=0, label=pl.int_range(pl.len()) % 2)
    return gradcast.Learner(**OPTIONS, **options).update(log)


@pytest.mark.parametrize(
    ("draw", "options", "expected"),
    [
        (lambda rng, size: rng.normal(0, 30, size).clip(-127, 127), {}, "vector"),
        (lambda rng, size: rng.normal(128, 30, size).clip(0, 255), {}, "vector"),
        (lambda rng, size: rng.integers(0, 2, size), {}, "vector"),
        (lambda rng, size: rng.integers(-1, 250, size), {}, "multi"),
        (lambda rng, size: rng.integers(-(2**31), 2**31, size), {}, "multi"),
        (lambda rng, size: rng.integers(0, 5000, size), {"quantity": "x"}, "vector"),
        (lambda rng, size: rng.normal(0, 30, size), {"multi": "x"}, "multi"),
    ],
)
def test_integer_lists_are_vectors_if_they_are_quantized(draw, options, expected):
    lists = draw(np.random.default_rng(0), (50, 16)).astype(int).tolist()
    for cells in (lists, list(map(json.dumps, lists)), ["|".join(map(str, cell)) for cell in lists]):
        assert learn_column(cells, **options).encoder.column_kinds == {"x": expected}


def test_commas_inside_list_elements_are_kept():
    lists = [["Paris, TX", "Rome, IT"], ["Paris, IT", "Rome, TX"]]
    learner = learn_column(list(map(json.dumps, lists)) * 100, keep="x")
    expected = learner.predict([{"x": cell} for cell in lists])
    assert expected[1] > expected[0]
    joined = pl.DataFrame({"x": ["|".join(cell) for cell in lists]})
    np.testing.assert_allclose(learner.predict(joined), expected, atol=1e-6)
    np.testing.assert_allclose(run_onnx(to_onnx(learner), joined), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"x": [0.5, 1.5], "user": 1}, r"pass one row as \[row\]"),
        ([{"x": [0.5, 1.5]}, None], "item 1 is NoneType"),
        ([{"x": "abc"}], 'has the text "abc"; expected 2 values'),
    ],
)
def test_malformed_rows_are_rejected(rows, message):
    learner = learn_column([[0.5, 1.5], [0.25, 2.5]])
    with pytest.raises(gradcast.InputError, match=message):
        learner.predict(rows)
    assert learner.predict([{"x": "None"}]) == learner.predict([{"x": None}])


@pytest.mark.parametrize("scalar_count", [1, 59])
def test_list_in_a_numeric_column_is_rejected(scalar_count):
    with pytest.raises(gradcast.InputError, match="expected one number"):
        learn_column([0.5, 1.5]).predict([{"x": [1.5, 2.5]}] + [{"x": 1.5}] * scalar_count)


@pytest.mark.parametrize("other_cells", [[], [1.5]])
def test_dict_in_a_numeric_column_is_rejected(other_cells):
    learner, rows = learn_column([0.5, 1.5]), [{"x": cell} for cell in (*other_cells, {"amount": 3.5})]
    for score in (learner.predict, lambda candidates: learner.rank({}, candidates)):
        with pytest.raises(gradcast.InputError, match=f'row {len(rows)}: column "x" is .*amount.*expected one number'):
            score(rows)


def test_list_of_policies_names_the_plural_option():
    with pytest.raises(gradcast.InputError, match="policies="):
        gradcast.backtest(create_day(0), label="label", policy=["iu", "bu"])
