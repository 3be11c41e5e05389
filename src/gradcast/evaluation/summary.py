"""The schema of `results.json`. Attribute names are its public keys; an attribute that was never set is omitted."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from gradcast.evaluation.late_labels import LateLabelSummary
from gradcast.evaluation.statistics import PairedTestResult


class SummaryModel(BaseModel):
    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class PeriodMetrics(SummaryModel):
    """The metrics of one scored period. None where the period leaves a metric undefined."""

    start: str = ""
    number: int
    rows: int
    logloss: float | None = None
    auc: float | None = None
    normalized_entropy: float | None = None
    calibration: float | None = None
    label_rate: float | None = None
    mean_prediction: float | None = None
    logloss_on_baseline_rows: float | None = None  # set only with a baseline
    group_auc: float | None = None  # this and the next two are set only with `group`
    ndcg: float | None = None
    mrr: float | None = None
    is_open: bool = False  # set only if the label window is open at the end of the log; then in no mean or test
    lag_weights: list[float] | None = None  # from lag 1; set only by policies that weight past periods


class SliceMetrics(SummaryModel):
    column: str
    value: str | None
    rows: int
    logloss: float | None
    logloss_on_baseline_rows: float | None
    auc: float | None
    calibration: float | None


class ReliabilityBin(SummaryModel):
    weight: float
    predicted: float
    observed: float


class FeatureAttribution(SummaryModel):
    """The typical contribution of each of look-ahead's offset features to the logit."""

    directions: list[str]
    lags: list[int | None]
    fields: list[str]
    effects: list[list[float]]  # (field, direction)


@dataclass(frozen=True)
class ColumnImportance(PairedTestResult):
    """The increase in logloss when a column is permuted. `mean` is None if it has one value in each sampled period."""

    name: str | None  # None for all the columns that were not measured separately, permuted together
    column_count: int
    series: list[float]  # by sampled period


class FeatureImportance(SummaryModel):
    logloss: float  # of the sampled rows, with no column permuted
    starts: list[str]  # of the sampled periods
    columns: list[ColumnImportance]  # the most important first


class _DiagnosticValues(SummaryModel):
    """Defined in `backtesting.analysis.gradients`."""

    smoothed_logloss: float | None
    local_regret: float | None
    optimization_error: float | None
    gradient_variation: float | None
    forecast_error: float | None


class PeriodDiagnostics(_DiagnosticValues):
    number: int
    relative_errors: list[float] | None  # this and `gradient_norms` have one value per point of the trajectory
    gradient_norms: list[float]


class GradientDiagnostics(_DiagnosticValues):
    """The inherited attributes are means over `periods`."""

    window: int
    periods: list[PeriodDiagnostics]


class MetricsSummary(SummaryModel):
    """What policies and the baseline have in common: means over periods, then over seeds; `*_std` is over seeds."""

    name: str
    logloss: float
    logloss_std: float | None = None
    auc: float | None = None
    auc_std: float | None = None
    normalized_entropy: float | None = None
    normalized_entropy_std: float | None = None
    calibration: float | None = None
    calibration_std: float | None = None
    group_auc: float | None = None
    group_auc_std: float | None = None
    ndcg: float | None = None
    ndcg_std: float | None = None
    mrr: float | None = None
    mrr_std: float | None = None
    gain: PairedTestResult | None = None  # the relative reduction of the reference's logloss
    periods: list[PeriodMetrics]
    reliability: list[ReliabilityBin] = []
    slices: list[SliceMetrics] = []

    @property
    def display_name(self) -> str:
        return self.name

    @property
    def closed_periods(self) -> list[PeriodMetrics]:
        """The periods whose labels are final."""
        return [period for period in self.periods if not period.is_open]


class PolicySummary(MetricsSummary, extra="allow"):
    """Extra keys come from the explanation of a user's policy."""

    description: str = ""
    control: bool
    sees_future: bool
    train_seconds: float
    rates: dict[str, Any] = {}
    importance: FeatureImportance | None = None
    reliance: FeatureAttribution | None = None
    replay_share: float | None = None
    diagnostics: GradientDiagnostics | None = None


class BaselineSummary(MetricsSummary):
    """The predictions logged in the column `name`."""

    rows: int  # scored rows that have a prediction
    certain_and_wrong: int  # wrong predictions of exactly 0 or 1

    @property
    def display_name(self) -> str:
        """Not the column's name, which could equal a policy's."""
        return "your baseline"


@dataclass(frozen=True)
class StalenessPoint(PairedTestResult):
    """The relative increase in logloss after `age` missed retrainings."""

    age: int


class StalenessCurve(SummaryModel):
    policy: str
    ages: list[StalenessPoint]


class DriftSeries(SummaryModel):
    mean: float | None
    series: list[float | None]  # by bin of consecutive periods


class FieldDrift(SummaryModel):
    """The drift of one input column."""

    name: str
    kind: str
    new_ids: DriftSeries
    mix_drift: DriftSeries
    rate_drift: DriftSeries
    has_rate_drift: bool = False  # significant between consecutive periods, or between thirds of the scored ones


class GateStop(SummaryModel):
    """A period that the daily job's gate would have stopped."""

    start: str
    check: str
    message: str


class CadenceSummary(SummaryModel):
    """One retraining period, scored on the rows that the backtest scored."""

    period: str
    logloss: float  # the mean of `losses`
    losses: list[float | None]  # by scored period of the backtest's own `period`
    gain: PairedTestResult | None = None  # over the backtest's own `period`
    retrainings: int  # periods with rows, over the whole log
    train_seconds: float


class CadenceComparison(SummaryModel):
    policy: str
    recommended: str
    sentence: str
    periods: list[CadenceSummary]  # the most frequent first


class CostSummary(SummaryModel):
    """Wall-clock time and memory of the backtest, then the size and latency of its winner."""

    read_seconds: float  # parsing, validation and encoding
    tune_seconds: float
    replay_seconds: float  # training and scoring, for all policies and seeds
    total_seconds: float  # also the analyses and the other cadences; not writing the results
    peak_memory_bytes: int | None  # of the main process
    model_bytes: int | None = None  # with the vocabulary and the optimizer's state
    row_seconds: float | None = None  # to encode and score one row
    batch_rows: int | None = None
    batch_seconds: float | None = None


class Verdict(SummaryModel):
    outcome: str = "untested"  # or "better", "worse", "noise"
    against: str | None = None
    sentence: str = ""
    caveats: list[str] = []
    calibration: str | None = None  # "low" or "high"; set only if the winner is poorly calibrated
    cost: str = ""


class OutputManifest(SummaryModel):
    """The optional files that a backtest wrote. A later backtest replaces or deletes only these."""

    predictions: bool = False
    model_version: int | None = None  # set if the model directory and config.toml were written
    digests: dict[str, str] | None = None  # SHA-256 by file name


class PolicyFailure(SummaryModel):
    """A policy that gave a NaN or infinite logit with some seed. It has no entry in `policies`."""

    name: str
    start: str  # of the first period that it could not score


class BacktestSummary(SummaryModel):
    verdict: Verdict = Verdict()
    rows: int
    scored_rows: int
    first: str
    last: str
    periods: int
    warmup: int
    season: int
    seeds: int
    winner: str | None  # None if every policy sees the future
    settings: dict[str, Any]
    policies: list[PolicySummary]
    failures: list[PolicyFailure] = []
    baseline: BaselineSummary | None = None
    ndcg_k: int | None = None  # set only with `group`
    late_labels: LateLabelSummary | None = None  # set only with `label_time`
    cadence: CadenceComparison | None = None
    cost: CostSummary | None = None
    gate: list[GateStop] = []
    staleness: list[StalenessCurve] = []
    fields: list[FieldDrift] = []
    written: OutputManifest | None = None

    def rank_by_logloss(self) -> list[MetricsSummary]:
        """Return the policies and the baseline in ascending order of logloss."""
        return sorted([*self.policies, *filter(None, [self.baseline])], key=lambda summary: summary.logloss)

    def get_policy(self, name: str | None) -> PolicySummary | None:
        return next((policy for policy in self.policies if policy.name == name), None)

    def get_reference(self) -> MetricsSummary | None:
        """Return what the winner is compared with: the baseline, else IU, else (or if IU won) the runner-up."""
        others = [policy for policy in self.policies if policy.name != self.winner and not policy.sees_future]
        runner_up = min(others, key=lambda policy: (policy.name != "iu", policy.control, policy.logloss), default=None)
        return self.baseline or runner_up
