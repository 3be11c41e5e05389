"""The model directory under file damage, failed writes, and concurrent readers and writers."""

import errno
import json
import os
import pickle
import resource
import shutil
import threading
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import xxhash

import gradcast
from gradcast import InputError, Learner, Stopped, update
from gradcast.learner import open_model
from gradcast.store import directory
from gradcast.store.catalog import Catalog
from gradcast.store.model_io import get_served_version
from tests.daily.simulated_days import (
    OPTIONS,
    assert_learned,
    get_day,
    get_days,
    predict_last_day,
    read_files,
    run_in_new_process,
)
from tests.store import crash_injection


def test_save_publishes_a_version_and_does_not_change_the_learner(new_directory):
    learner = Learner(**OPTIONS).update(get_days(3))
    assert (
        learner.save(new_directory),
        learner.update(get_day(3)).save(new_directory),
        get_served_version(new_directory),
    ) == (1, 2, 2)
    assert_learned(new_directory, get_days(4))
    update(new_directory, get_days(5))
    np.testing.assert_array_equal(predict_last_day(new_directory), learner.update(get_day(4)).predict(get_day(15)))


def test_unrelated_directory_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="is not a model directory"):
            Learner(**OPTIONS).update(get_day(0)).save(target)
        with pytest.raises(InputError, match="is not a model directory"):
            update(target, get_day(0), **OPTIONS)
        with pytest.raises(InputError, match="is not a model directory"):
            Learner.load(target)
    assert read_files(tmp_path) == {"notes.txt": b"mine"}


def test_old_versions_and_rows_are_pruned(new_directory):
    for day in range(16):
        update(new_directory, get_day(day), retain=3, **OPTIONS)
    assert sorted(path.stem for path in (new_directory / "versions").iterdir()) == ["13", "14", "15", "16"]
    assert len(list((new_directory / "rows").iterdir())) == 3


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_every_damaged_file_is_reported_by_name(model_directory, damage):
    for name, original in read_files(model_directory).items():
        if name == directory.LOCK_FILE:
            continue
        path, middle = model_directory / name, len(original) // 2
        path.write_bytes(
            original[:middle] + (bytes([original[middle] ^ 1]) + original[middle + 1 :]) * (damage == "flip")
        )
        if damage == "delete":
            path.unlink()
        if name in ("catalog.json", "versions/2.safetensors"):
            for read in (Learner.load, gradcast.status, lambda path: update(path, get_day(10))):
                with pytest.raises(InputError, match=name):
                    read(model_directory)
        else:
            assert gradcast.status(model_directory)["damaged"] == [name]
        path.write_bytes(original)


def test_damaged_rows_file_is_rewritten_when_the_period_is_passed_again(model_directory):
    max((model_directory / "rows").iterdir()).write_bytes(b"?")
    update(model_directory, get_day(9))
    assert gradcast.status(model_directory)["damaged"] == []


def test_later_format_is_rejected(model_directory):
    path = model_directory / "catalog.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="is in format 99"):
        Learner.load(model_directory)


def test_pickle_in_a_version_file_is_not_executed(model_directory, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    catalog = Catalog.read(model_directory)
    (model_directory / catalog.served_version.file_name).write_bytes(payload := pickle.dumps(Marker()))
    catalog.checksums[catalog.served_version.file_name] = xxhash.xxh3_64_hexdigest(payload)
    (model_directory / "catalog.json").write_text(catalog.to_json())
    with pytest.raises(InputError, match="not a file that gradcast wrote"):
        Learner.load(model_directory)
    assert not (tmp_path / "ran").exists()


def test_second_writer_waits_for_the_lock_or_times_out(model_directory):
    with directory.open_transaction(model_directory):
        with pytest.raises(Stopped, match="another gradcast process is still writing"):
            update(model_directory, get_day(10), wait=0)
        writers = [threading.Thread(target=update, args=(model_directory, get_day(10))) for _ in range(2)]
        for writer in writers:
            writer.start()
        assert get_served_version(model_directory) == 2
    for writer in writers:
        writer.join()
    assert get_served_version(model_directory) == 3
    assert_learned(model_directory, get_days(11))


def test_reader_retries_when_its_version_is_pruned(model_directory, monkeypatch):
    compute_checksum = directory._compute_file_checksum

    def compute_checksum_then_prune(path):
        monkeypatch.undo()
        checksum = compute_checksum(path)
        for day in range(10, 14):
            update(model_directory, get_day(day), retain=2)
        return checksum

    monkeypatch.setattr(directory, "_compute_file_checksum", compute_checksum_then_prune)
    assert open_model(model_directory)[1] == 6


def test_files_are_synced_before_the_catalog_is_replaced(model_directory, monkeypatch):
    synced = []
    monkeypatch.setattr(
        directory, "_fsync_path", lambda path: synced.append((path.name, get_served_version(model_directory)))
    )
    update(model_directory, get_day(10))
    synced_before_commit = {name for name, version in synced if version == 2}
    assert synced_before_commit >= {
        "3.safetensors",
        max((model_directory / "rows").iterdir()).name,
        "rows",
        "versions",
        directory.DRAFT_CATALOG_FILE,
    }
    assert synced[-1] == (model_directory.name, 3)


def test_full_disk_at_any_fsync_loses_no_data(model_directory, tmp_path, monkeypatch):
    previous = predict_last_day(model_directory)
    expected = Learner(**OPTIONS).update(get_days(12)).predict(get_day(15))
    for failing_call in count():
        calls, copy = count(), shutil.copytree(model_directory, tmp_path / str(failing_call))

        def fsync(descriptor, calls=calls, failing_call=failing_call):
            if next(calls) == failing_call:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", fsync)
        try:
            update(copy, get_days(10, 12))
            break
        except OSError:
            np.testing.assert_array_equal(
                predict_last_day(copy), previous if get_served_version(copy) == 2 else expected
            )
        update(copy, get_days(10, 12))
        np.testing.assert_array_equal(predict_last_day(copy), expected)
    assert failing_call > 5


def _update_with_file_size_limit(model_directory):
    before = read_files(model_directory)
    update(
        shutil.copytree(model_directory, model_directory.with_name("warmup")), get_day(10)
    )  # writes the kernel cache
    for limit in (40_000, 1000, 0):  # bytes per file: truncates the version, the rows, every file
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match="too large"):
            update(model_directory, get_day(10))
        assert read_files(model_directory) == before


def test_truncated_write_leaves_the_directory_unchanged(model_directory):
    run_in_new_process(_update_with_file_size_limit, model_directory)
    update(model_directory, get_day(10))
    assert_learned(model_directory, get_days(11))


def test_directory_survives_sigkill(tmp_path):
    assert crash_injection.run_crash_trials(tmp_path, trial_count=6, seed=0).total() == 6
