import json
import shutil

import pytest

import gradcast
from gradcast import InputError, Learner
from gradcast.persistence.state_file import read_state
from gradcast.store.catalog import Catalog
from gradcast.store.directory import read_with_retry
from gradcast.store.migrations import MIGRATIONS, get_current_format
from tests.daily.simulated_days import assert_learned, flip_labels, get_day, get_days, read_files


def register_migration(monkeypatch, name):
    """Add a format whose upgrade increments the catalog's `retain` and appends `name` to a version's "applied"."""

    def upgrade(kind, state):
        if kind == "catalog":
            return state | {"retain": state["retain"] + 1}
        return state | {"applied": [*state.get("applied", []), name]}

    monkeypatch.setitem(MIGRATIONS, get_current_format(), upgrade)


def read_applied_migrations(model_directory):
    def read(directory):
        return {
            number: directory.read_version(version, "journal").get("applied", [])
            for number, version in directory.catalog.versions.items()
        }

    return read_with_retry(model_directory, read)


def test_each_file_is_upgraded_in_order_from_its_own_format(model_directory, monkeypatch):
    register_migration(monkeypatch, "first")
    assert Catalog.read(model_directory).retain == 8
    gradcast.update(model_directory, get_day(10))
    assert json.loads((model_directory / "catalog.json").read_text())["format"] == get_current_format()
    assert read_state(model_directory / "versions" / "3.safetensors")["format"] == get_current_format()
    assert Catalog.read(model_directory).retain == 8
    assert read_applied_migrations(model_directory) == {1: ["first"], 2: ["first"], 3: []}

    register_migration(monkeypatch, "second")
    assert Catalog.read(model_directory).retain == 9
    assert read_applied_migrations(model_directory) == {1: ["first", "second"], 2: ["first", "second"], 3: ["second"]}


def test_reading_an_earlier_format_changes_no_file(model_directory, monkeypatch):
    before = read_files(model_directory)
    register_migration(monkeypatch, "first")
    assert_learned(model_directory, get_days(10))
    assert read_files(model_directory) == before


def test_replay_and_rollback_work_across_formats(model_directory, monkeypatch):
    register_migration(monkeypatch, "first")
    gradcast.update(model_directory, flip_labels(get_day(9)))
    assert_learned(model_directory, get_days(9), flip_labels(get_day(9)))
    gradcast.rollback(model_directory)
    assert_learned(model_directory, get_days(10))


def test_later_format_is_rejected_in_the_catalog_and_in_a_version(model_directory, tmp_path, monkeypatch):
    with monkeypatch.context() as later_release:
        register_migration(later_release, "first")
        message = f"is in format {get_current_format()}, .* upgrade gradcast"
        gradcast.update(model_directory, get_day(10))
        catalog = Catalog.read(model_directory)
    with pytest.raises(InputError, match=f"catalog.json {message}"):
        Learner.load(model_directory)
    copy = shutil.copytree(model_directory, tmp_path / "copy")
    (copy / "catalog.json").write_text(catalog.to_json())
    with pytest.raises(InputError, match=f"3.safetensors {message}"):
        Learner.load(copy)
