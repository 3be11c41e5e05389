import pytest

import gradcast
from gradcast import Learner
from gradcast.persistence.spill import SpilledValue
from gradcast.store.catalog import DEFAULT_RETAIN, Catalog
from gradcast.store.model_io import ReplayData, save_model
from tests.daily.simulated_days import OPTIONS, assert_learned, flip_labels, get_day, get_days


def save_with_replay_data(model_directory, day_count):
    learner = Learner(**OPTIONS)
    checkpoint_index = max(day_count - DEFAULT_RETAIN, 0)
    periods = []
    with learner.open_log(get_days(day_count)) as log:
        for index, raw in enumerate(log.iter_periods()):
            if index == checkpoint_index:
                checkpoint_state = {key: SpilledValue(part) for key, part in learner.state_dict().items()}
            if index >= checkpoint_index:
                periods.append(SpilledValue(raw))
            learner.learn_period(raw)
    return save_model(model_directory, learner.state_dict(), ReplayData(checkpoint_state, periods))


@pytest.mark.parametrize("day_count", [3, 10])
def test_save_with_replay_data_builds_the_same_directory_as_update(tmp_path, day_count):
    save_with_replay_data(tmp_path / "saved", day_count)
    gradcast.update(tmp_path / "updated", get_days(day_count), **OPTIONS)
    exclude = {"versions": {"__all__": {"published"}}, "source_digests": True, "events": True}
    actual, expected = (Catalog.read(tmp_path / name).model_dump(exclude=exclude) for name in ("saved", "updated"))
    assert actual == expected


def test_untrained_checkpoint_gets_a_new_number_in_an_existing_directory(model_directory):
    assert save_with_replay_data(model_directory, 3) == 4
    assert [version["version"] for version in gradcast.status(model_directory)["versions"]] == [1, 2, 4]
    gradcast.update(model_directory, flip_labels(get_day(0)))
    assert_learned(model_directory, flip_labels(get_day(0)), get_days(1, 3))
    assert [gradcast.rollback(model_directory)["version"] for _ in range(2)] == [4, 2]
