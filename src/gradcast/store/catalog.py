"""`catalog.json`, the index of a model directory. Replacing this one file publishes a change atomically.

The field aliases are the stored keys.
"""

import json
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import xxhash
from pydantic import BaseModel, Field, ValidationError

from gradcast.config import LogSettings
from gradcast.errors import InputError
from gradcast.features.label_times import count_open_periods
from gradcast.logs import Calendar
from gradcast.store.conversion_summary import ConversionSummary
from gradcast.store.history import (
    MAX_EVENT_COUNT,
    Event,
    EventKind,
    LiveSettingName,
    PeriodComparison,
    ScheduledChange,
)
from gradcast.store.journal import PeriodRecord, list_lineage
from gradcast.store.migrations import check_format, get_current_format, upgrade_state

CATALOG_FILE = "catalog.json"
DEFAULT_RETAIN = 7
MAX_DROPPED_DIGESTS = 1000

type VersionIdentity = tuple[int, int, datetime]  # the same in a copy of the directory, and different in any other
type SourceDigests = dict[int, dict[str, int]]  # period number → source key → digest of the rows that it last had


class Version(BaseModel, populate_by_name=True):
    """Metadata of one saved learner state. Version 0 is untrained: it holds the settings of a new directory."""

    number: Annotated[int, Field(alias="number")]
    parent_number: Annotated[int | None, Field(alias="parent")]  # the version that was served before this one
    # The start of this version's sequence of updates: a new directory's first version, or a saved learner.
    root_number: Annotated[int, Field(alias="line")]
    journal_digest: Annotated[int, Field(alias="lineage")]  # see `compute_journal_digest`
    last_period_number: Annotated[int | None, Field(alias="through")]  # None if untrained
    first_period_number: Annotated[int | None, Field(alias="first")] = None  # None if untrained, and in format 1
    rows_learned: Annotated[int, Field(alias="rows_learned")]
    published: Annotated[datetime, Field(alias="published")]
    settings: Annotated[dict[str, Any], Field(alias="settings")]
    # Period number → digest, for the periods after the oldest retained version: a rollback may replay those.
    period_digests: Annotated[dict[int, int], Field(alias="period_digests")]

    @property
    def identity(self) -> VersionIdentity:
        return self.number, self.journal_digest, self.published

    @property
    def file_name(self) -> str:
        return f"versions/{self.number}.safetensors"

    @property
    def log_settings(self) -> LogSettings:
        """The settings that define periods and label windows."""
        names = ["period", "timezone"]
        if self.settings.get("label_time"):
            names += ["time", "label_time", "label_window"]
        return LogSettings.model_validate({name: self.settings.get(name) for name in names})

    @property
    def calendar(self) -> Calendar:
        return Calendar(self.log_settings)

    @property
    def open_period_count(self) -> int:
        """An upper bound of the number of periods whose label windows are open; 0 without `label_window`."""
        return count_open_periods(self.log_settings)

    @property
    def is_trained(self) -> bool:
        return self.last_period_number is not None

    def has_compatible_periods(self, other: "Version") -> bool:
        """Return whether a period's number and rows mean the same in both versions."""
        return all(self.settings.get(name) == other.settings.get(name) for name in ("period", "timezone", "label"))


class PendingPeriod(BaseModel, populate_by_name=True):
    """A period whose rows, in their current form, the head version has not been trained on."""

    record: Annotated[PeriodRecord, Field(alias="record")]
    is_complete: Annotated[bool, Field(alias="complete")] = True  # whether its rows extend to the period's end
    # "stopped" by the gate, or "undone" by a rollback.
    blocked_state: Annotated[Literal["stopped", "undone"] | None, Field(alias="held")] = None
    failed_check: Annotated[str | None, Field(alias="check")] = None
    failure_message: Annotated[str | None, Field(alias="message")] = None


class Catalog(BaseModel, populate_by_name=True):
    """The versions, pending periods and files of a model directory."""

    served_number: Annotated[int, Field(alias="serving")] = 0
    # The version that updates continue from, if that is not the served one.
    candidate_number: Annotated[int | None, Field(alias="candidate")] = None
    latest_number: Annotated[int, Field(alias="latest")] = 0  # kept so that version numbers are never reused
    retain: Annotated[int, Field(alias="retain")] = DEFAULT_RETAIN
    versions: Annotated[dict[int, Version], Field(alias="versions")] = {}  # by version number
    pending: Annotated[dict[int, PendingPeriod], Field(alias="waiting")] = {}  # by period number
    # Settings that later updates changed: file format options, and options for columns that appeared later.
    setting_changes: Annotated[dict[str, Any], Field(alias="amended")] = {}
    # (period number, digest) of the inputs that were dropped, or were blocked or skipped and then corrected.
    dropped_digests: Annotated[list[tuple[int, int]], Field(alias="dropped")] = []
    source_digests: Annotated[SourceDigests, Field(alias="source_digests")] = {}  # for the periods with stored rows
    promoted_numbers: Annotated[list[int], Field(alias="promoted")] = []  # exempt from pruning; in promotion order
    retain_promoted: Annotated[int | None, Field(alias="retain_promoted")] = None
    scheduled_changes: Annotated[list[ScheduledChange], Field(alias="scheduled_changes")] = []
    cancelled_changes: Annotated[list[ScheduledChange], Field(alias="cancelled_changes")] = []  # by rollbacks
    # The candidate's evaluation since the served version last changed, by period number.
    comparisons: Annotated[dict[int, PeriodComparison], Field(alias="comparisons")] = {}
    # The stored scores of this period and earlier ones may be those of a version that was rolled back.
    last_undone_number: Annotated[int | None, Field(alias="last_undone")] = None
    events: Annotated[list[Event], Field(alias="events")] = []
    conversions: Annotated[ConversionSummary, Field(alias="conversions")] = ConversionSummary()
    checksums: Annotated[dict[str, str], Field(alias="files")] = {}  # by path relative to the model directory

    @property
    def served_version(self) -> Version:
        return self.versions[self.served_number]

    @property
    def head_version(self) -> Version:
        """The version that updates continue from, and that `pending` refers to: the candidate, or the served one."""
        return self.versions[self.served_number if self.candidate_number is None else self.candidate_number]

    def get_baseline_file_name(self, period_number: int) -> str | None:
        """Return the name of the file with the period's `baseline` predictions, if one is stored."""
        return next((name for name in self.checksums if name.startswith(f"scores/{period_number}_baseline_")), None)

    def get_version(self, number: int | None = None) -> Version:
        """Return the trained version `number`, by default the served one, or raise an InputError."""
        if number is None and not self.served_version.is_trained:
            if self.candidate_number is not None:
                advice = f"run `gradcast promote`, or pass --model-version {self.candidate_number} for the candidate"
                raise InputError(f"no version is served yet; {advice}")
            raise InputError("the model has learned no period yet; `gradcast status` lists the pending ones")
        available = sorted(version.number for version in self.versions.values() if version.is_trained)
        if number is not None and (isinstance(number, bool) or number not in available):
            listed = ", ".join(map(str, available)) or "none"
            raise InputError(f"there is no version {number!r}; the directory has {listed}")
        return self.versions[self.served_number if number is None else number]

    def serve_version(self, version: Version, kind: EventKind) -> None:
        """Serve `version`. After a promotion, the head version remains the head; otherwise `version` becomes it."""
        head_number = self.head_version.number if kind == "promote" else version.number
        if kind == "promote" and 0 < self.served_number < version.number:
            version.parent_number = self.served_number
        if version.number != self.served_number or head_number == version.number:
            self.comparisons = {}
        self.served_number = version.number
        self.candidate_number = None if head_number == version.number else head_number
        self.add_version_event(version, kind)

    def add_version_event(self, version: Version, kind: EventKind) -> None:
        assert version.last_period_number is not None
        period = version.calendar.format_period(version.last_period_number)
        self.add_event(Event(kind=kind, version=version.number, period=period))

    def add_event(self, event: Event) -> None:
        """Append `event`, unless it repeats the last stop, as when a blocked job is run again."""
        last_stop = next((old for old in reversed(self.events) if old.kind == "stop"), None)
        if not (last_stop and last_stop.model_copy(update={"time": event.time}) == event):
            self.events = [*self.events, event][-MAX_EVENT_COUNT:]

    def list_changes(self, name: LiveSettingName, period_number: int | None = None) -> list[ScheduledChange]:
        """Return the head version's changes of a setting, oldest first; only those up to `period_number`, if given."""
        return [
            change
            for change in self.scheduled_changes
            if (change.name, change.root_number) == (name, self.head_version.root_number)
            and (period_number is None or change.first_period_number <= period_number)
        ]

    def list_dropped_columns(self, period_number: int | None = None) -> list[str]:
        return [str(change.value) for change in self.list_changes("ignore", period_number)]

    def get_next_settings(self) -> dict[str, Any]:
        """Return the head version's settings, with every change that later updates made."""
        settings = self.head_version.settings | self.setting_changes
        if dropped_columns := self.list_dropped_columns():
            settings["ignore"] = list(dict.fromkeys([*settings["ignore"], *dropped_columns]))
        for change in (*self.list_changes("negative_rate"), *self.list_changes("lr")):
            settings[change.name] = change.value
        if self.list_changes("lr"):
            settings.pop("rates", None)
        return settings

    @property
    def undone_period_numbers(self) -> list[int]:
        return [number for number, period in self.pending.items() if period.blocked_state == "undone"]

    def add_dropped_digests(self, entries: Iterable[tuple[int, int]]) -> None:
        """Ignore these (period number, digest) inputs if they are passed again."""
        self.dropped_digests = list(dict.fromkeys([*self.dropped_digests, *entries]))[-MAX_DROPPED_DIGESTS:]

    def to_json(self) -> str:
        content = self.model_dump(mode="json", by_alias=True)
        stored = {"format": get_current_format(), "checksum": _compute_checksum(content), "content": content}
        return json.dumps(stored, indent=1)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the catalog of `directory`, verify its checksum, and upgrade it to the current format."""
        path = directory / CATALOG_FILE
        try:
            stored = json.loads(path.read_bytes())
            check_format(path, stored["format"])
            if stored["checksum"] == _compute_checksum(stored["content"]):
                return cls.model_validate(upgrade_state("catalog", stored["content"], stored["format"]))
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(_describe_missing_catalog(directory)) from None
        except (json.JSONDecodeError, UnicodeError, ValidationError, KeyError, TypeError):
            pass
        raise InputError(f"{path} is damaged; restore the directory from a backup, or train into a new model directory")


def get_rows_file_name(record: PeriodRecord) -> str:
    return format_rows_file_name(record.period_number, record.digest)


def format_rows_file_name(period_number: int, digest: int) -> str:
    return f"rows/{period_number}_{digest:016x}.safetensors"


def format_scores_file_name(period_number: int) -> str:
    return f"scores/{period_number}.safetensors"


def format_baseline_file_name(period_number: int, digest: int) -> str:
    return f"scores/{period_number}_baseline_{digest:016x}.safetensors"


def compute_journal_digest(journal: list[PeriodRecord]) -> int:
    """Return a hash that identifies the exact sequence of periods and rows in `journal`."""
    return xxhash.xxh3_64_intdigest(repr(list_lineage(journal)).encode())


def _compute_checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def _describe_missing_catalog(directory: Path) -> str:
    if (directory / "model" / CATALOG_FILE).is_file():
        return f"{directory} is not a model directory; did you mean {directory / 'model'}?"
    problem = f"is not a model directory: it has no {CATALOG_FILE}" if directory.exists() else "does not exist"
    return f"{directory} {problem}; `gradcast update` and `gradcast backtest --out` write model directories"
