"""The schema of `paper.json`."""

from typing import Any, NotRequired, TypedDict


class PolicyResults(TypedDict):
    auc: list[list[float | None]]  # by seed, then by scored period
    logloss: list[list[float | None]]
    numbers: list[int]  # of the scored periods
    seconds_a_period: float  # mean training time per period
    rates: dict[str, Any]  # initial learning rates
    replay_share: float | None


class ExperimentResults(TypedDict):
    rows: int
    periods: int
    warmup: int
    last: int  # the last period's number
    seeds: int
    lags: list[int]
    studied: str  # the FGD policy of Table 3 and Figure 3
    settings: dict[str, Any]
    models: dict[str, dict[str, PolicyResults]]  # by model, then by policy
    digests: NotRequired[dict[str, str]]  # SHA-256 of the other files that were written, by name
    figure3: NotRequired[dict[str, Any]]  # `model`, and the keys of `GradientDiagnostics`
