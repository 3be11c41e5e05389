"""Reconcile the settings that `update` is given with those stored in the model directory."""

from collections.abc import Collection
from typing import Any

from gradcast.config import Settings
from gradcast.daily.live_settings import schedule_change
from gradcast.errors import InputError
from gradcast.learner import Learner, load_learner
from gradcast.plugins import resolve_trusted_paths
from gradcast.policies import normalize_policy_name
from gradcast.store.catalog import Catalog, Version
from gradcast.store.directory import Transaction
from gradcast.store.history import LiveSettingName

FILE_FORMAT_SETTINGS = {
    "format",
    "time_format",
    "header",
    "separator",
    "decimal",
    "encoding",
    "outlier_times",
}  # may change
COLUMN_SETTINGS = {"ignore", "id", "quantity", "multi", "keep"}  # may be extended with new columns
LIVE_SETTINGS: tuple[LiveSettingName, ...] = ("negative_rate", "lr")  # may change from the next period on
RUNTIME_SETTINGS = {"threads", "device", "trust"}  # apply to one run
BACKTEST_SETTINGS = {"group", "slice"}  # do not affect the model
INFERRED_SETTINGS = {"column_formats", "learned_kinds"}  # a config file may hold them; the directory's values win


def load_with_setting_changes(transaction: Transaction, version: Version, provided: Settings) -> Learner:
    """Load `version`, with `catalog.setting_changes` applied.

    If `version` is the head, the changes in `provided` are first validated and added to the catalog.
    """
    catalog = transaction.catalog
    learner = load_learner(transaction, version, **get_runtime_options(provided))
    if version is catalog.head_version:
        columns = set(learner.encoder.columns) | learner.encoder.schema.unique_sketches.keys()
        stored = _resolve_stored_settings(catalog, provided)
        changes = _find_changes(provided, stored, columns)
        _resolve_stored_settings(catalog, provided, **changes)  # validates the result before a change is scheduled
        dropped_columns = set(catalog.list_dropped_columns()) - set(stored.keep)
        if names := sorted(dropped_columns.intersection(changes.get("keep", ()))):
            raise InputError(
                f'--keep cannot restore the dropped column "{names[0]}"; roll back to a version from before it was '
                "dropped, or train into a new model directory"
            )
        if version.is_trained:
            changes = _schedule_live_changes(transaction, changes, learner)
        elif "negative_rate" in changes or "lr" in changes:
            name = "lr" if "lr" in changes else "negative_rate"
            raise _create_conflict_error(name, "cannot change before the first period is learned")
        catalog.setting_changes |= changes
    current = _resolve_stored_settings(catalog, provided)
    # A column that was dropped after this version's last period is still used until then.
    later_columns = set(catalog.list_dropped_columns()) - set(version.settings["ignore"])
    current = current.replace(ignore=tuple(name for name in current.ignore if name not in later_columns))
    # With the head version's `warmup`, a replay tunes on the same periods as that version did.
    learner.override_settings(**{name: getattr(current, name) for name in (*catalog.setting_changes, "warmup")})
    return learner


def get_runtime_options(provided: Settings) -> dict[str, Any]:
    return provided.model_dump(include=RUNTIME_SETTINGS & provided.model_fields_set)


def _schedule_live_changes(transaction: Transaction, changes: dict[str, Any], learner: Learner) -> dict[str, Any]:
    """Schedule the `changes` that apply from the next period on, and return those that apply to every period."""
    for setting_name in LIVE_SETTINGS:
        if setting_name in changes:
            schedule_change(transaction, setting_name, changes[setting_name])
    encoder = learner.encoder
    ignored = changes.get("ignore", ())
    old_ignored = transaction.catalog.get_next_settings()["ignore"]
    read_columns = {*encoder.columns, *encoder.schema.unique_sketches}
    dropped_columns = [name for name in ignored if name in read_columns and name not in old_ignored]
    if dropped_columns and set(encoder.columns) <= set(ignored):
        raise _create_conflict_error("ignore", "would drop every column of the model")
    for name in dropped_columns:
        if name in (f"time.{part}" for part in learner.settings.time_feature):
            raise _create_conflict_error("ignore", f'cannot drop the time feature "{name}"')
        schedule_change(transaction, "ignore", name)
    return {name: value for name, value in changes.items() if name not in LIVE_SETTINGS}


def _resolve_stored_settings(catalog: Catalog, provided: Settings, **changes: Any) -> Settings:
    stored = catalog.get_next_settings() | changes
    return Settings.resolve(**resolve_trusted_paths(stored, provided.trust, "the model directory"))


def _find_changes(provided: Settings, stored: Settings, learned_columns: Collection[str]) -> dict[str, Any]:
    """Return the changes in `provided` that a trained model accepts, and raise an InputError for any other."""
    names = sorted(provided.model_fields_set - RUNTIME_SETTINGS - BACKTEST_SETTINGS - INFERRED_SETTINGS)
    provided = provided.replace(policy=normalize_policy_name(provided.policy))
    changes: dict[str, Any] = {}
    for name in names:
        new, old = getattr(provided, name), getattr(stored, name)
        if name in COLUMN_SETTINGS:
            added = [column for column in new if column not in old]
            if name not in ("keep", "ignore") and (
                conflicts := [column for column in added if column in learned_columns]
            ):
                raise _create_conflict_error(name, f'cannot change column "{conflicts[0]}" after training on it')
            changes |= {name: (*old, *added)} if added else {}
        elif new != old and name in (*FILE_FORMAT_SETTINGS, *LIVE_SETTINGS):
            changes[name] = new
        elif name == "baseline" and old is None and new not in learned_columns:
            changes |= {name: new} if new else {}
        elif new != old:
            new, old = (settings.to_portable_dict().get(name, "not set") for settings in (provided, stored))
            raise _create_conflict_error(name, f"is {new}, which conflicts with the stored value ({old})")
    return changes


def _create_conflict_error(name: str, problem: str) -> InputError:
    return InputError(f'setting "{name}" {problem}; omit it, or train into a new model directory')
