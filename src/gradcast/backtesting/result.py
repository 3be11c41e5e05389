"""The result of a backtest, and the files that it writes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from pydantic_core import to_json

from gradcast.backtesting import output
from gradcast.backtesting.comparison import PolicyResult
from gradcast.engine.objective import compute_probabilities
from gradcast.errors import InputError
from gradcast.evaluation.summary import BacktestSummary, OutputManifest
from gradcast.learner import Learner
from gradcast.logs.writer import write_tables
from gradcast.report import render_report, render_report_frame
from gradcast.training.dataset import EncodedDataset

_VERSION_DIGITS = 20  # an upper bound


class BacktestResult:
    """What `gradcast.backtest` returns.

    Attributes:
        summary: The content of `results.json`, as a dict.
    """

    def __init__(
        self, summary: BacktestSummary, results: list[PolicyResult], dataset: EncodedDataset, learner: Learner | None
    ) -> None:
        self.summary = summary.to_dict()
        self._results, self._learner = results, learner
        self._positions = None  # the scored rows' indices in the input, if their predictions were kept
        if results[0].runs[0].logits:
            self._positions = np.concatenate([dataset[i].positions for i in range(summary.warmup, len(dataset))])

    @property
    def winner(self) -> str | None:
        """The deployable policy with the lowest logloss."""
        return self.summary["winner"]

    @property
    def verdict(self) -> str:
        """One sentence with the winner, its gain and interval, its training time, and any poor calibration."""
        return self.summary["verdict"]["sentence"]

    @property
    def learner(self) -> Learner:
        """The winner, trained on the whole log."""
        if self._learner is None:
            raise InputError("no policy in this backtest can be deployed; add one that does not see the future")
        return self._learner

    @property
    def table(self) -> pl.DataFrame:
        """The headline metrics, one row per policy, in ascending order of logloss. A failed policy's are null."""
        columns = ["name", "logloss", "auc", "normalized_entropy", "calibration", "train_seconds"]
        if self.summary["settings"].get("group"):
            columns += "group_auc", "ndcg", "mrr"
        rows = [{column: policy[column] for column in columns} for policy in self.summary["policies"]]
        rows += [{"name": failure["name"]} for failure in self.summary["failures"]]
        return pl.DataFrame(rows).sort("logloss", nulls_last=True)

    @property
    def predictions(self) -> pl.DataFrame:
        """`row`, `policy`, `seed` and `p` for every scored row. Requires `save_predictions=True`."""
        return pl.concat(self._iter_predictions())

    def _iter_predictions(self) -> Iterator[pl.DataFrame]:
        if self._positions is None:
            raise InputError("predictions are kept only with save_predictions=True")
        order = np.argsort(self._positions)
        rows = pl.DataFrame({"row": self._positions[order]})
        for result in self._results:
            for seed, run in enumerate(result.runs, result.settings.seed):
                probabilities = compute_probabilities(np.concatenate(run.logits)[order])
                yield rows.with_columns(policy=pl.lit(result.name), seed=pl.lit(seed, pl.Int64), p=probabilities)

    def save(self, out: str | Path) -> None:
        """Write the results, the report and the winner, replacing those of an earlier backtest.

        Args:
            out: The output directory.

        Example:
            >>> import gradcast
            >>> log = gradcast.simulate(periods=4, rows=200)
            >>> gradcast.backtest(log, time="time", label="label", policies="iu", model="fm", lr=0.1).save("run")
            >>> gradcast.status("run/model")["rows_learned"]
            800
        """
        directory = Path(out)
        manifest = OutputManifest(predictions=self._positions is not None)
        own_names = output.prepare_output_directory(directory, manifest.predictions, self._learner is not None)
        report = render_report(BacktestSummary.model_validate(self.summary))
        with output.stage_files(directory, output.RESULTS_FILE) as staging_directory:
            (staging_directory / output.REPORT_FILE).write_text(report, encoding="utf-8")
            if manifest.predictions:
                write_tables(self._iter_predictions(), staging_directory / output.PREDICTIONS_FILE)
            if self._learner:
                (staging_directory / output.CONFIG_FILE).write_text(self._learner.settings.to_toml(), encoding="utf-8")
            manifest.digests = {path.name: output.compute_file_digest(path) for path in staging_directory.iterdir()}
            with (staging_directory / output.RESULTS_FILE).open("wb") as file:
                # Saving the model cannot be undone, so the disk space for the results is allocated before it.
                file.write(self._encode_summary(manifest) + b" " * _VERSION_DIGITS)
                file.flush()
                if self._learner:
                    manifest.model_version = self._learner.save(directory / output.MODEL_DIRECTORY)
                file.seek(0)
                file.truncate(file.write(self._encode_summary(manifest)))
        self.summary["written"] = manifest.model_dump()
        output.delete_stale_files(directory, own_names, manifest)

    def _encode_summary(self, manifest: OutputManifest) -> bytes:
        return to_json(self.summary | {"written": manifest.model_dump()}, indent=1, inf_nan_mode="null")

    def _repr_html_(self) -> str:
        """Return the report, for Jupyter and other notebooks."""
        return render_report_frame(BacktestSummary.model_validate(self.summary))

    def __repr__(self) -> str:
        return f"{self.verdict}\n{self.table}"
