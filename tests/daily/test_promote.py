"""Candidates, promotion, pinned versions and their retention."""

import numpy as np
import pytest

import gradcast
from gradcast import InputError, Stopped
from tests.daily.simulated_days import (
    OPTIONS,
    assert_learned,
    format_day,
    get_day,
    get_days,
    get_pending_states,
    predict_last_day,
    read_files,
)


def list_versions(model_directory):
    return [version["version"] for version in gradcast.status(model_directory)["versions"]]


def add_candidate(model_directory, day):
    return gradcast.update(model_directory, get_day(day), promote=False)["candidate"]["version"]


def test_candidate_is_served_only_after_promotion(model_directory):
    served = gradcast.status(model_directory)["version"]
    add_candidate(model_directory, 10)
    candidate = add_candidate(model_directory, 11)
    assert_learned(model_directory, get_days(10))
    pinned = gradcast.Learner.load(model_directory, model_version=candidate).predict(get_day(15))

    status = gradcast.promote(model_directory)
    assert (status["version"], status["candidate"], status["promoted"]) == (candidate, None, True)
    assert_learned(model_directory, get_days(12))
    np.testing.assert_array_equal(predict_last_day(model_directory), pinned)
    files = read_files(model_directory)
    gradcast.promote(model_directory)
    assert read_files(model_directory) == files
    assert gradcast.rollback(model_directory)["version"] == served  # not the candidate that was never served


def test_plain_update_serves_the_candidate_only_with_new_periods(model_directory):
    candidate = add_candidate(model_directory, 10)
    files = read_files(model_directory)
    assert gradcast.update(model_directory, get_day(10))["candidate"]["version"] == candidate
    assert read_files(model_directory) == files
    assert gradcast.update(model_directory, get_day(11))["candidate"] is None
    assert_learned(model_directory, get_days(12))


def test_new_directory_serves_nothing_before_promotion(new_directory):
    status = gradcast.update(new_directory, get_days(10), promote=False, retain=2, **OPTIONS)
    assert (status["version"], status["comparison"]["outcome"]) == (0, "untested")
    for function in (gradcast.Learner.load, gradcast.rollback):
        with pytest.raises(InputError, match="no version is served yet; run `gradcast promote`"):
            function(new_directory)
    add_candidate(new_directory, 10)
    gradcast.promote(new_directory)
    assert_learned(new_directory, get_days(11))


def test_rollback_undoes_the_candidate(model_directory):
    previous = gradcast.status(model_directory)["version"]
    served = gradcast.update(model_directory, get_day(10))["version"]
    add_candidate(model_directory, 11)
    status = gradcast.rollback(model_directory, served)
    assert (status["version"], status["candidate"]) == (served, None)
    assert get_pending_states(model_directory) == {format_day(11): "undone"}

    gradcast.update(model_directory, accept=format_day(11), promote=False)
    assert gradcast.rollback(model_directory)["version"] == previous
    assert list(get_pending_states(model_directory)) == [format_day(10), format_day(11)]
    with pytest.raises(Stopped, match="a rollback undid"):
        gradcast.update(model_directory, get_day(12))


def test_promoting_an_earlier_version_undoes_no_learning(model_directory):
    earlier = gradcast.status(model_directory)["version"]
    latest = gradcast.update(model_directory, get_day(10))["version"]
    status = gradcast.promote(model_directory, earlier)
    assert (status["version"], status["candidate"]["version"], status["waiting"]) == (earlier, latest, [])
    gradcast.update(model_directory, get_day(11))
    assert_learned(model_directory, get_days(12))


def test_served_and_promoted_versions_are_kept_without_their_rows(new_directory):
    gradcast.update(new_directory, get_days(2), retain=2, **OPTIONS)
    promoted = add_candidate(new_directory, 2)
    gradcast.promote(new_directory)
    served = gradcast.update(new_directory, get_day(3))["version"]
    candidates = [add_candidate(new_directory, day) for day in range(4, 10)]
    assert list_versions(new_directory) == [promoted, served, *candidates[-3:]]
    assert len(list((new_directory / "rows").iterdir())) == 2
    assert_learned(new_directory, get_days(4))
    assert gradcast.Learner.load(new_directory, model_version=promoted).rows_learned == 900

    gradcast.promote(new_directory, retain_promoted=1)
    assert list_versions(new_directory) == [served, *candidates[-3:]]
    assert gradcast.rollback(new_directory)["version"] == served
    gradcast.update(new_directory, get_days(10), accept=f"{format_day(4)}..{format_day(9)}")
    assert_learned(new_directory, get_days(10))


def test_invalid_promotion_changes_nothing(model_directory, tmp_path):
    candidate = add_candidate(model_directory, 10)
    (model_directory / f"versions/{candidate}.safetensors").write_bytes(b"damaged")
    files = read_files(model_directory)
    for options, message in [
        ({"version": 99}, "no version 99"),
        ({"retain_promoted": 0}, "1 or more"),
        ({}, "damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            gradcast.promote(model_directory, **options)
    assert read_files(model_directory) == files
    with pytest.raises(InputError, match="does not exist"):
        gradcast.promote(tmp_path / "absent")
    assert gradcast.rollback(model_directory, candidate - 1)["candidate"] is None


def test_saving_the_served_learner_would_revert_the_candidate(model_directory):
    learner = gradcast.Learner.load(model_directory)
    add_candidate(model_directory, 10)
    with pytest.raises(InputError, match="its candidate is version"):
        learner.save(model_directory)
