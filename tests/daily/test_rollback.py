import polars as pl
import pytest

import gradcast
from gradcast import InputError, Stopped, rollback, update
from tests.daily.simulated_days import (
    OPTIONS,
    assert_learned,
    flip_labels,
    format_day,
    get_day,
    get_days,
    get_pending_states,
)

BAD_ROWS = flip_labels(get_day(10), 40)


@pytest.mark.parametrize(
    ("override", "learned"),
    [
        ({"data": get_day(10)}, get_day(10)),
        ({"skip": format_day(10)}, BAD_ROWS.clear()),
        ({"accept": format_day(10)}, BAD_ROWS),
    ],
)
def test_undone_period_blocks_updates_until_corrected_or_overridden(model_directory, override, learned):
    before = gradcast.status(model_directory)
    update(model_directory, BAD_ROWS)
    after = rollback(model_directory)
    assert (after["version"], after["periods"]) == (before["version"], before["periods"])
    for data in (get_day(11), pl.concat([get_days(10), BAD_ROWS, get_days(11, 13)])):
        with pytest.raises(Stopped, match=f"a rollback undid {format_day(10)}"):
            update(model_directory, data)
        assert_learned(model_directory, get_days(10))
    assert update(model_directory, **override)["version"] == before["version"] + 2
    assert_learned(model_directory, get_days(10), learned, get_days(11, 13))


def test_late_rows_do_not_unblock_an_undone_period(model_directory):
    update(model_directory, BAD_ROWS.head(290))
    rollback(model_directory)
    with pytest.raises(Stopped, match="rollback"):
        update(model_directory, BAD_ROWS)
    assert update(model_directory, accept=format_day(10))["rows_learned"] == 3300


def test_rollback_of_a_multi_period_update_keeps_all_rows(model_directory):
    update(model_directory, get_days(10, 16), retain=2)
    rollback(model_directory)
    assert get_pending_states(model_directory) == {format_day(day): "undone" for day in range(10, 16)}
    update(model_directory, accept=f"{format_day(10)}..{format_day(15)}")
    assert_learned(model_directory, get_days(16))


def test_correction_can_be_rolled_back(model_directory):
    update(model_directory, flip_labels(get_day(8)))
    rollback(model_directory)
    assert get_pending_states(model_directory) == {format_day(8): "undone"}
    update(model_directory, get_day(10), drop=format_day(8))
    update(model_directory, flip_labels(get_day(8)))
    assert_learned(model_directory, get_days(11))


def test_rollback_can_be_reversed(model_directory):
    latest = update(model_directory, get_day(10))["version"]
    rollback(model_directory, 1)
    assert_learned(model_directory, get_days(3))
    with pytest.raises(InputError, match="no version before 1"):
        rollback(model_directory)
    with pytest.raises(InputError, match="there is no version 9; the directory has 1, 2, 3"):
        rollback(model_directory, 9)
    assert rollback(model_directory, latest)["waiting"] == []
    assert_learned(model_directory, get_days(11))


def test_rollback_recovers_from_a_damaged_version(model_directory):
    version = update(model_directory, get_day(10))["version"]
    (model_directory / "versions" / f"{version}.safetensors").write_bytes(b"")
    rollback(model_directory)
    update(model_directory, accept=format_day(10))
    assert_learned(model_directory, get_days(11))
    assert gradcast.status(model_directory)["damaged"] == []


def test_rollback_cancels_the_skip_of_a_learned_period(model_directory):
    update(model_directory, skip=format_day(8))
    assert rollback(model_directory)["waiting"] == []
    update(model_directory, flip_labels(get_day(7)))
    assert_learned(model_directory, get_days(7), flip_labels(get_day(7)), get_days(8, 10))


def test_rollback_of_a_saved_model_restores_the_daily_job(model_directory):
    gradcast.Learner(**OPTIONS).update(flip_labels(get_days(2))).save(model_directory)
    assert rollback(model_directory)["waiting"] == []
    update(model_directory, get_day(10))
    assert_learned(model_directory, get_days(11))


def test_rollback_drops_a_change_whose_replay_start_is_damaged(model_directory, caplog):
    update(model_directory, flip_labels(get_day(8)))
    (model_directory / "versions" / "1.safetensors").write_bytes(b"")
    assert rollback(model_directory)["waiting"] == []
    assert f"Dropped the changes to {format_day(8)}" in caplog.text
    update(model_directory, get_day(10))
    assert_learned(model_directory, get_days(11))
