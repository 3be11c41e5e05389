"""The public, thread-safe API of a learner: `update`, the scoring calls, `save` and `load`."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from gradcast.config import Settings
from gradcast.distributed.runtime import create_policy, is_distributed
from gradcast.engine.objective import compute_probabilities
from gradcast.errors import InputError
from gradcast.features import FeatureEncoder
from gradcast.features.value_checks import check_values
from gradcast.learner.period_learner import PeriodLearner, count_learned_rows
from gradcast.logs import Calendar, Data, Log, read_rows
from gradcast.logs.log import OnlyOutliersError
from gradcast.native.types import Float32Array, Float64Array
from gradcast.plugins import collect_trusted_paths, resolve_trusted_paths
from gradcast.policies import Policy
from gradcast.policies.horizon import Horizons, compute_horizons, map_by_horizon
from gradcast.scoring import Candidates, predict_dicts, rank_candidates
from gradcast.store.catalog import Version
from gradcast.store.directory import ModelDirectory
from gradcast.store.journal import PeriodRecord
from gradcast.store.model_io import BaseVersions, ReplayData, load_served_state, save_model
from gradcast.store.read_write_lock import ReadWriteLock

logger = logging.getLogger("gradcast")


class Learner(PeriodLearner):
    """A click model and its retraining policy.

    Unless the learning rates are set by `lr` or by `config`, it tunes them once it has been given enough periods.
    It is thread-safe: during `update`, other threads predict, save, copy and fork it at a period boundary.

    Args:
        config: A TOML file, such as a backtest's `config.toml`, or a `Settings` object.
        **options: Settings by name, as on the command line. They override those of `config`.

    Example:
        >>> import gradcast
        >>> *history, today = gradcast.simulate(periods=4, rows=200).partition_by("time")
        >>> learner = gradcast.Learner(time="time", label="label", policy="iu", model="fm", lr=0.1)
        >>> learner.update(history).predict(today).shape
        (200,)
    """

    def __init__(self, config: str | Path | Settings | None = None, **options: Any) -> None:
        super().__init__(_resolve_settings(config, options))
        self.default_horizon = 0  # of rows without a time; a server raises it as the version ages
        self._base_versions: BaseVersions = {}
        self._lock = ReadWriteLock()

    def __getstate__(self) -> dict[str, Any]:
        """Return a copy, because pickle reads the state after the lock is released."""
        return self._copy_attributes({})

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _lock=ReadWriteLock())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        learner = memo[id(self)] = object.__new__(type(self))
        learner.__setstate__(self._copy_attributes(memo))
        return learner

    def _copy_attributes(self, memo: dict[int, Any]) -> dict[str, Any]:
        with self._lock.acquire():
            return copy.deepcopy({name: value for name, value in vars(self).items() if name != "_lock"}, memo)

    @classmethod
    def from_components(
        cls, settings: Settings, encoder: FeatureEncoder, policy: Policy, journal: list[PeriodRecord]
    ) -> Self:
        """Assemble a learner from tuned `settings`, and an encoder and a policy that have processed `journal`."""
        learner = cls(settings)
        learner.encoder, learner.policy, learner.journal = encoder, policy, journal
        learner.encoder.settings = learner.settings
        learner.rows_learned = count_learned_rows(journal, settings.label_delay)
        return learner

    def update(self, data: Data) -> Self:
        """Learn the periods in `data`, each of which must be complete. Missing periods count as empty.

        Periods that were already learned may be passed again unchanged, or with `label_time` with new label times
        while their window is open. If a period raises an `InputError`, the periods before it stay learned.

        Args:
            data: Paths, or Polars, pandas or Arrow tables.

        Returns:
            This learner.

        Example:
            >>> import gradcast
            >>> learner = gradcast.Learner(time="time", label="label", policy="iu", model="fm", lr=0.1)
            >>> learner.update(gradcast.simulate(periods=4, rows=200)).rows_learned
            800
        """
        with ignore_only_outliers(), self.open_log(data) as log:
            for raw_period in filter(len, log.iter_periods()):
                record = PeriodRecord.from_period(raw_period)
                with self._lock.acquire(is_exclusive=True):
                    if self.last_period_number is None or record.period_number > self.last_period_number:
                        self.learn_period(raw_period, record)
                    else:
                        self._check_learned(record)
                        self._restate_labels(raw_period, record)
        with self._lock.acquire(is_exclusive=True):
            self.tune_if_ready()
            if self.settings.label_time:
                self.open_periods.policy.train_served_policy()
        return self

    def predict(self, data: Data) -> Float64Array:
        """Predict rows of the period after the last one learned.

        Args:
            data: Paths, or Polars, pandas or Arrow tables, with the model's feature columns.

        Returns:
            Each row's probability of a positive label, in input order.

        Example:
            >>> import gradcast
            >>> log = gradcast.simulate(periods=4, rows=200)
            >>> learner = gradcast.Learner(time="time", label="label", policy="iu", model="fm", lr=0.1).update(log)
            >>> learner.predict(log.drop("label").head(3)).shape
            (3,)
        """
        if (probabilities := self._lock.call_shared(predict_dicts, self, data)) is not None:
            return probabilities
        with self._lock.acquire():  # one model scores every batch
            batches = [probabilities for _, probabilities in self.predict_batches(data)]
        return np.concatenate(batches or [np.zeros(0)])

    def rank(self, context: Mapping[str, Any], candidates: Candidates, top_k: int | None = 10) -> pl.DataFrame:
        """Score candidates that share a context, whose part of the model is computed once.

        Args:
            context: The values that all candidates share, such as the user's, by column.
            candidates: The other columns, as a list of dicts, a dict of columns or a table.
            top_k: The maximum number of candidates to return, or None for all.

        Returns:
            Each candidate's `index` in `candidates` and its probability `p`, best first. Ties keep their input order.

        Example:
            >>> import gradcast
            >>> log = gradcast.simulate(periods=4, rows=200)
            >>> learner = gradcast.Learner(time="time", label="label", policy="iu", model="fm", lr=0.1).update(log)
            >>> context = log.select("user", "device", "site", "slot").row(0, named=True)
            >>> learner.rank(context, [{"item": item} for item in log["item"].unique()], top_k=3).shape
            (3, 2)
        """
        with self._lock.acquire():
            return rank_candidates(self, context, candidates, top_k).to_table()

    def explain(self, data: Data, permutations: int = 64) -> pl.DataFrame:
        """Split each row's logit into the contributions of its columns: their Shapley values against typical rows.

        Args:
            data: Rows, as for `predict`.
            permutations: How many column orders to sample for a tower or trees. Linear and FM terms are exact.

        Returns:
            A row for each input row, with `base` and each column that the model uses. It sums to the row's logit.

        Example:
            >>> import gradcast
            >>> log = gradcast.simulate(periods=4, rows=200)
            >>> learner = gradcast.Learner(time="time", label="label", policy="iu", model="fm", lr=0.1).update(log)
            >>> learner.explain(log.head(3)).columns
            ['base', 'device', 'item', 'site', 'slot', 'user']
        """
        from gradcast.explanation import Explainer  # only explanations pay for the import

        with self._lock.acquire():
            explainer = Explainer(self.encoder, self.policy, permutations)
            batches = [
                explainer.explain_batch(columns, len(table), self.compute_horizons(table))
                for table, columns in self.read_batches(data)
            ]
            return pl.concat(batches) if batches else explainer.create_empty_table()

    def save(self, model_directory: str | Path) -> int:
        """Publish this learner as the served version of a model directory.

        Args:
            model_directory: A model directory, or a new or empty directory.

        Returns:
            The number of the new version.

        Raises:
            InputError: This learner was loaded from the directory or saved to it, and it now serves another version.

        Example:
            >>> import gradcast
            >>> learner = gradcast.Learner(time="time", label="label", policy="iu", model="fm", lr=0.1)
            >>> learner.update(gradcast.simulate(periods=4, rows=200)).save("model")
            1
        """
        with self._lock.acquire():
            replay = None
            if checkpoint := self.replay_checkpoint:
                journal = self.journal[: checkpoint.period_count]
                state = self._build_state(journal, checkpoint.encoder_state, checkpoint.policy_state)
                replay = ReplayData(state, checkpoint.raw_periods, checkpoint.source_digests)
            return save_model(model_directory, self.state_dict(), replay, self._base_versions)

    @staticmethod
    def load(model_directory: str | Path, model_version: int | None = None, **runtime_options: Any) -> "Learner":
        """Load the served version of a model directory.

        Args:
            model_directory: Written by `save`, `gradcast.update` or a backtest.
            model_version: The number of a retained version, such as the candidate; by default the served one.
            **runtime_options: `threads`, `device` and `trust`, which are not stored with a model.

        Returns:
            A learner that predicts and learns exactly as the saved one would.

        Example:
            >>> import gradcast
            >>> learner = gradcast.Learner(time="time", label="label", policy="iu", model="fm", lr=0.1)
            >>> version = learner.update(gradcast.simulate(periods=4, rows=200)).save("model")
            >>> gradcast.Learner.load("model", threads=1).rows_learned
            800
        """
        return open_model(model_directory, model_version, **runtime_options)[0]

    def open_log(
        self,
        data: Data,
        pending_records: Sequence[PeriodRecord] = (),
        exempt_numbers: Callable[[Calendar], set[int]] | None = None,
    ) -> Log:
        """Open a log of rows to learn. Columns that only a backtest's metrics use may be absent.

        Outlier times are judged against the learned periods and `pending_records`, as well as the log's own.
        `exempt_numbers` is passed to `Log`.
        """
        ignored = self.settings.ignore + ((self.settings.baseline,) if self.settings.baseline else ())
        settings = self._get_reader_settings().replace(baseline=None, group=None, slice=(), ignore=ignored)
        records = [*self.journal, *pending_records]
        row_counts = {record.period_number: record.row_count for record in records if record.row_count}
        first_number = 0 if self.last_period_number is None else self.last_period_number + 1
        log = Log(data, settings, first_number, row_counts, exempt_numbers)
        if self.journal and log.settings.period != self.settings.period:
            log.close()
            raise InputError(
                f"{log.sources[0].name}: its times read as --period {log.settings.period}, but the model's periods are "
                f"{self.settings.period}; write the times as in the log that it has learned"
            )
        with self._lock.acquire(is_exclusive=True):
            self.override_settings(time_format=log.settings.time_format, column_formats=log.settings.column_formats)
            if not self.journal:  # the first log determines how periods are numbered
                self.override_settings(time=log.settings.time, period=log.settings.period)
                self.policy = create_policy(self.settings, self.calendar.season)
        return log

    def _get_reader_settings(self) -> Settings:
        """Add the known feature kinds, which determine how a CSV cell such as "39,68" is parsed."""
        with self._lock.acquire():
            return self.settings.replace(learned_kinds=self.encoder.reader_kinds)

    def predict_batches(self, data: Data) -> Iterator[tuple[pl.DataFrame, Float64Array]]:
        """Yield each batch of input rows with its probabilities, in bounded memory."""
        for table, columns in self.read_batches(data):
            logits = self.compute_logits(columns, len(table), self.compute_horizons(table), is_checked=True)
            yield table, compute_probabilities(logits)

    def read_batches(self, data: Data) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Yield each batch of input rows with its feature columns."""
        if not self.journal:
            raise InputError("the model has learned nothing yet; call `update` first")
        if isinstance(data, list | tuple) and not data:
            return
        feature_names = set(self.encoder.columns)
        for table, columns in read_rows(data, self._get_reader_settings(), feature_names):
            if len(table):
                self.encoder.require_columns(columns.columns)
            yield table, columns

    def compute_horizons(self, table: pl.DataFrame) -> Horizons:
        """Return how many retrainings were missed before each input row's period."""
        if self.last_period_number is None or not self.policy.can_expire:
            return 0
        return compute_horizons(table, self.settings, self.last_period_number, self.default_horizon)

    def predict_columns(self, columns: pl.DataFrame, row_count: int, horizons: Horizons = 0) -> Float64Array:
        """Predict from the feature columns that `read_rows` returns. An absent column counts as empty."""
        return compute_probabilities(self.compute_logits(columns, row_count, horizons))

    def compute_logits(
        self, columns: pl.DataFrame, row_count: int, horizons: Horizons = 0, is_checked: bool = False
    ) -> Float32Array:
        """With `is_checked`, warn of a column whose values are unlike all those of training."""
        with self._lock.acquire():
            rows = self.encoder.lookup_rows(columns, row_count)
            if is_checked:
                check_values(self.encoder.row_lookup, columns, rows)
            return map_by_horizon(self.policy.compute_logits_at, rows, horizons)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], **runtime_options: Any) -> Self:
        stored = resolve_trusted_paths(state["settings"], collect_trusted_paths(runtime_options), "the model directory")
        learner = cls(**stored | runtime_options)
        learner.load_state_dict(state)
        return learner


@contextmanager
def ignore_only_outliers() -> Iterator[None]:
    """Log a warning, instead of failing, if `outlier_times="drop"` leaves an input without rows."""
    try:
        yield
    except OnlyOutliersError as error:
        logger.warning("%s", error)


def _resolve_settings(config: str | Path | Settings | None, options: Mapping[str, Any]) -> Settings:
    """Apply `options` to a `Settings` object as `Settings.resolve` applies them to a file."""
    if not isinstance(config, Settings):
        return Settings.resolve(config, **options)
    if not (overrides := {name: value for name, value in options.items() if value is not None}):
        return config
    names = config.model_fields_set - ({"rates"} if "lr" in overrides else set())
    return Settings.resolve(**{name: getattr(config, name) for name in names} | overrides)


def open_model(
    model_directory: str | Path, model_version: int | None = None, **runtime_options: Any
) -> tuple[Learner, int]:
    """Return the learner and the number of version `model_version`, or of the served version."""
    state, version = load_served_state(model_directory, model_version, memory_map=is_distributed())
    learner = Learner.from_state_dict(state, **runtime_options)
    learner._base_versions[Path(model_directory).resolve()] = version.identity
    return learner, version.number


def load_learner(directory: ModelDirectory, version: Version, **runtime_options: Any) -> Learner:
    """Load a version for one run of the daily job. Some of the learner's arrays stay mapped from its file."""
    return Learner.from_state_dict(directory.read_version(version, memory_map=True), **runtime_options)
