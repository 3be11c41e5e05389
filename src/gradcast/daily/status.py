"""`gradcast.status`: the versions, the learned periods with their metrics, and the pending periods.

The field names of the models below are public: they are the keys of `gradcast status --json`.
"""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from gradcast.config import LogSettings
from gradcast.daily.candidate_scoring import compare_on_data
from gradcast.daily.candidate_verdict import CandidateComparison, summarize_comparisons
from gradcast.daily.schedule import find_finished_periods, find_missing_periods
from gradcast.errors import InputError
from gradcast.features.label_times import WINDOW_SETTINGS, find_last_closed_period
from gradcast.logs import Calendar, Data
from gradcast.logs.time.period_ranges import format_period_ranges
from gradcast.store.catalog import Catalog, Version
from gradcast.store.conversion_summary import ConversionCounts
from gradcast.store.directory import ModelDirectory, read_with_retry
from gradcast.store.history import EventKind
from gradcast.store.journal import METRIC_NAMES, PeriodRecord

type ColumnShares = dict[str, dict[str, float | None]]  # column name → "unknown", "missing" and "drift"
_ABSENT_SHARES = {"unknown": None, "missing": 1.0, "drift": None}


class VersionStatus(BaseModel):
    version: int
    learned_through: str | None  # the last period that it has trained on
    rows_learned: int
    published: str
    delivered_through: str | None  # later than `learned_through` by `label_delay` periods
    labels_final_through: str | None  # earlier than `learned_through` by `label_window`
    promoted: bool  # whether `promote` has exempted it from pruning

    def describe_learning(self) -> str:
        if self.learned_through is None:
            return f"no rows learned yet: those through {self.delivered_through} wait for --label-delay"
        text = f"{self.rows_learned:,} rows learned through {self.learned_through}"
        if self.delivered_through != self.learned_through:
            return f"{text}; later rows, through {self.delivered_through}, wait for --label-delay"
        if self.labels_final_through is None:
            return f"{text}; no label window has closed yet"
        if self.labels_final_through != self.learned_through:
            return f"{text}; its labels are final through {self.labels_final_through}"
        return text


class PeriodStatus(BaseModel):
    start: str
    rows: int
    label_rate: float | None
    ruling: Literal["accepted", "skipped"] | None  # the override, by --accept or --skip


class LearnedPeriodStatus(PeriodStatus):
    logloss: float | None
    auc: float | None
    normalized_entropy: float | None
    calibration: float | None
    # "open": learned with the labels so far, within `label_window`. "delayed": held back by `label_delay`.
    labels: Literal["final", "open", "delayed"]
    columns: ColumnShares

    def format_notes(self) -> str:
        label_note = {"final": None, "open": "window open", "delayed": "not learned yet"}[self.labels]
        return ", ".join(filter(None, [self.ruling, label_note]))


class PendingPeriodStatus(PeriodStatus):
    state: Literal["unfinished", "queued", "stopped", "undone"]  # "stopped" by the gate, "undone" by a rollback
    check: str | None  # the gate check that failed
    message: str | None


class EventStatus(BaseModel):
    kind: EventKind
    time: str
    version: int | None
    period: str | None
    check: str | None
    message: str | None


class SettingChangeStatus(BaseModel):
    start: str  # the first period that it applies to
    name: str
    value: float | str


class ModelStatus(VersionStatus):
    """The inherited fields describe the served version. The periods are those of the candidate, if there is one."""

    policy: str
    model: str
    tuned: bool
    candidate: VersionStatus | None
    comparison: CandidateComparison | None
    versions: list[VersionStatus]
    periods: list[LearnedPeriodStatus]
    waiting: list[PendingPeriodStatus]
    missing: list[str]  # ranges of periods that have ended and were never passed to `update`
    conversions: ConversionCounts | None  # None without `label_time`
    events: list[EventStatus]
    settings: dict[str, Any]  # those of the next period
    setting_changes: list[SettingChangeStatus]
    damaged: list[str] = []  # files that are missing or fail their checksum; set only by `status`

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude=None if "damaged" in self.model_fields_set else {"damaged"})

    def describe_versions(self) -> list[str]:
        """Return a sentence on the served version, and one on the candidate if there is one."""
        if self.version:
            tuning_text = "" if self.tuned else " Its learning rates are not tuned yet."
            served_text = f"Version {self.version} is served: {self.policy} on {self.model}"
            sentences = [f"{served_text}, with {self.describe_learning()}.{tuning_text}"]
        else:
            sentences = ["No version is served yet." if self.candidate else "Nothing is learned yet."]
        if candidate := self.candidate:
            sentences.append(f"Version {candidate.version} is the candidate, with {candidate.describe_learning()}.")
        return sentences

    def list_roles(self, version: VersionStatus) -> list[str]:
        roles = {"served": version.version == self.version, "candidate": version == self.candidate}
        return [name for name, has_role in (roles | {"promoted": version.promoted}).items() if has_role]


def status(
    model_directory: str | Path, data: Data | None = None, *, labels: Data | None = None, **runtime_options: Any
) -> dict[str, Any]:
    """Describe a model directory, and verify the checksum of each of its files.

    Args:
        model_directory: A directory that `update`, `backtest` or `Learner.save` wrote.
        data: Labeled rows later than the candidate's, on which to compare it with the served version. They are not
            stored. By default, the comparison is on the rows that were passed to `update`.
        labels: Conversions of the rows in `data`, as for `update`. They are not stored either.
        **runtime_options: `threads`, `device` and `trust`, for scoring `data`.

    Returns:
        What `gradcast status --json` prints: the fields of `ModelStatus`, as a plain dict.

    Example:
        >>> import gradcast
        >>> log = gradcast.simulate(periods=4, rows=200)
        >>> _ = gradcast.update("model", log, time="time", label="label", policy="iu", model="fm", lr=0.1)
        >>> status = gradcast.status("model")
        >>> status["learned_through"], status["waiting"], status["damaged"]
        ('2024-01-04', [], [])
    """
    if labels is not None and data is None:
        raise InputError("--labels has the conversions of LATER_ROWS; pass those rows too")

    def verify_directory(directory: ModelDirectory) -> ModelStatus:
        catalog = directory.catalog
        damaged = [name for name in catalog.checksums if not directory.has_valid_checksum(name)]
        if damaged and Catalog.read(directory.path) != catalog:
            raise FileNotFoundError(damaged[0])  # pruned by a concurrent writer: retry with the new catalog
        journal = directory.read_journal(catalog.head_version)
        if data is not None:
            comparisons = compare_on_data(directory, data, labels, runtime_options)
            catalog = catalog.model_copy(update={"comparisons": comparisons})
        return build_status(catalog, journal).model_copy(update={"damaged": damaged})

    return read_with_retry(model_directory, verify_directory).to_dict()


def build_status(catalog: Catalog, journal: list[PeriodRecord]) -> ModelStatus:
    """Build the status from the catalog and the head version's journal, without reading any file."""
    served, head = catalog.served_version, catalog.head_version
    calendar = head.calendar
    finished_numbers = find_finished_periods(catalog, calendar)
    versions = {number: _describe_version(version, catalog) for number, version in sorted(catalog.versions.items())}
    has_candidate = catalog.candidate_number is not None
    return ModelStatus(
        **versions[served.number].model_dump(),
        policy=served.settings["policy"],
        model=served.settings["model"],
        tuned="rates" in served.settings or "lr" in served.settings,
        candidate=versions[head.number] if has_candidate else None,
        comparison=summarize_comparisons(catalog, catalog.comparisons) if has_candidate else None,
        versions=[version for number, version in versions.items() if catalog.versions[number].is_trained],
        periods=_describe_journal(journal, catalog),
        waiting=[
            PendingPeriodStatus(
                **_describe_period(period.record, calendar),
                state=period.blocked_state or ("queued" if number in finished_numbers else "unfinished"),
                check=period.failed_check,
                message=period.failure_message,
            )
            for number, period in sorted(catalog.pending.items())
        ],
        missing=format_period_ranges(find_missing_periods(catalog, calendar), calendar),
        conversions=catalog.conversions.counts if head.settings.get("label_time") else None,
        events=[
            EventStatus(**event.model_dump(exclude={"time"}), time=event.time.isoformat()) for event in catalog.events
        ],
        settings=catalog.get_next_settings(),
        setting_changes=[
            SettingChangeStatus(start=calendar.format_period(c.first_period_number), name=c.name, value=c.value)
            for c in catalog.scheduled_changes
            if c.root_number == head.root_number
        ],
    )


def _find_label_limits(version: Version) -> tuple[int, int]:
    """Return the numbers of the last period that a trained version has learned, and of the last with final labels."""
    assert version.last_period_number is not None
    last_learned = version.last_period_number - version.settings.get("label_delay", 0)
    if not version.settings.get("label_window"):
        return last_learned, last_learned
    settings = LogSettings.model_construct(**{name: version.settings[name] for name in WINDOW_SETTINGS})
    return last_learned, min(last_learned, find_last_closed_period(settings, version.last_period_number))


def _describe_version(version: Version, catalog: Catalog) -> VersionStatus:
    names: list[str | None] = [None, None, None]
    if (last_number := version.last_period_number) is not None:
        first_number = version.first_period_number
        names = [
            None if first_number is not None and number < first_number else version.calendar.format_period(number)
            for number in (*_find_label_limits(version), last_number)
        ]
    return VersionStatus(
        version=version.number,
        learned_through=names[0],
        rows_learned=version.rows_learned,
        published=version.published.isoformat(),
        delivered_through=names[2],
        labels_final_through=names[1],
        promoted=version.number in catalog.promoted_numbers,
    )


def _describe_journal(journal: list[PeriodRecord], catalog: Catalog) -> list[LearnedPeriodStatus]:
    if not journal:
        return []
    calendar = catalog.head_version.calendar
    last_learned, last_final = _find_label_limits(catalog.head_version)
    absent_shares: ColumnShares = {}  # of each column so far, for a period in which it has no values
    periods = []
    for record in journal:
        number = record.period_number
        absent_shares |= dict.fromkeys(record.columns, _ABSENT_SHARES)
        shares = absent_shares | _describe_columns(record) if record.row_count else {}
        for name in catalog.list_dropped_columns(number):
            shares.pop(name, None)
        period = LearnedPeriodStatus(
            **_describe_period(record, calendar),
            **{name: getattr(record, name) for name in METRIC_NAMES},
            labels="delayed" if number > last_learned else "open" if number > last_final else "final",
            columns=shares,
        )
        periods.append(period)
    return periods


def _describe_columns(record: PeriodRecord) -> ColumnShares:
    return {
        name: {"unknown": statistics.unknown_share, "missing": statistics.missing_share, "drift": statistics.drift}
        for name, statistics in record.column_statistics.items()
    }


def _describe_period(record: PeriodRecord, calendar: Calendar) -> dict[str, Any]:
    """Return the fields of `PeriodStatus`."""
    positive_count = record.positive_count if record.known_positive_count is None else record.known_positive_count
    return {
        "start": calendar.format_period(record.period_number),
        "rows": record.row_count,
        "label_rate": positive_count / record.row_count if record.row_count else None,
        "ruling": record.override,
    }
