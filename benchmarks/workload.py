"""A simulated Criteo-shaped log, in every format that a benchmark needs. The last day is held out."""

from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

import gradcast
from benchmarks.real_logs import compute_logloss
from benchmarks.timing import Measurement
from gradcast.engine.objective import compute_probabilities
from gradcast.features import FeatureEncoder
from gradcast.logs import Log
from gradcast.policies import create_local_policy
from gradcast.training.dataset import encode_log
from gradcast.training.progressive_validation import ProgressiveValidator

COLUMNS = {"time": "time", "label": "label"}
TEST_ROW_COUNT = 50_000
MAX_IDS = 50_000_000  # none is evicted, so that the peers can share the ids


class Workload:
    def __init__(self, directory: Path, row_count: int, field_count: int = 39, day_count: int = 5) -> None:
        """With a `field_count` under 39, the fields with the most ids are kept."""
        self.path_stem = directory / f"{row_count}x{field_count}"
        self.row_count, self.field_count, self.day_count = row_count, field_count, day_count
        self.name = f"{row_count / 1e6:g}M rows, {field_count} fields"

    @cached_property
    def log(self):
        rows_per_day = self.row_count // self.day_count
        log = gradcast.simulate(shape="criteo", periods=self.day_count + 1, rows=rows_per_day, drift="gradual")
        return log.select(*COLUMNS, *log.columns[-self.field_count :])[: self.row_count + TEST_ROW_COUNT]

    @cached_property
    def labels(self):
        return self.log["label"].to_numpy()

    @cached_property
    def steps(self):
        settings = gradcast.Settings.resolve(**COLUMNS, id=self.log.columns[2:], max_ids=MAX_IDS)
        with Log(self.log, settings) as log:
            return list(encode_log(log, FeatureEncoder(settings)))

    def get_feature_ids(self) -> np.ndarray:
        """Return every row's ids, in the log's order."""
        return np.concatenate([step.period.rows.feature_ids[np.argsort(step.positions)] for step in self.steps])

    def measure_training(self, **options) -> Measurement:
        """Measure what `backtest` reports as `train_seconds`: growing the tables and shuffling included."""
        settings = gradcast.Settings.resolve(**{"policy": "iu", "lr": 0.03} | options)
        validator = ProgressiveValidator(create_local_policy(settings, 7))
        test_rows = self.steps[-1].rows
        p = compute_probabilities(validator.learn_steps(self.steps[:-1]).compute_logits(test_rows))
        return Measurement(validator.train_seconds, compute_logloss(test_rows.labels, p))

    def compute_test_logloss(self, p) -> float:
        return compute_logloss(self.labels[self.row_count :], np.asarray(p))

    def write_files(self, suffix: str, build_table, **csv_options) -> tuple[Path, Path]:
        """Write `build_table()` once, as a training file and a test file, and return their paths."""
        train_path, test_path = Path(f"{self.path_stem}.{suffix}"), Path(f"{self.path_stem}-test.{suffix}")
        if not test_path.exists():
            table = build_table()
            table[: self.row_count].write_csv(train_path, **csv_options)
            table[self.row_count :].write_csv(test_path, **csv_options)
        return train_path, test_path

    def write_tsv(self):
        return self.write_files("tsv", lambda: self.log, separator="\t")

    def write_libsvm(self):
        def build_table():
            ids = pl.from_numpy(self.get_feature_ids())
            return ids.select(pl.Series("label", self.labels), pl.all().cast(pl.String) + ":1")

        return self.write_files("svm", build_table, separator=" ", include_header=False)

    def write_vw(self):
        from benchmarks.baselines.vowpal_wabbit import format_lines

        def build_table():
            return format_lines(self.log.drop(*COLUMNS), self.labels, namespaces=False).to_frame()

        return self.write_files("vw", build_table, include_header=False, quote_style="never")
