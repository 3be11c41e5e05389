"""The catalog's records of a job's history: events, scheduled setting changes, and the candidate's evaluation.

The field names are the stored keys.
"""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

MAX_EVENT_COUNT = 500  # a server reads the catalog at every poll, so its size is bounded

type EventKind = Literal["update", "candidate", "promote", "rollback", "save", "stop"]
type LiveSettingName = Literal["negative_rate", "lr", "ignore"]


class Event(BaseModel):
    """A change of the served version or the candidate, or a stop by the gate."""

    kind: EventKind
    time: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    version: int | None = None  # None for a stop
    period: str | None = None  # the version's last period, or the stopped one
    check: str | None = None
    message: str | None = None


class ScheduledChange(BaseModel):
    """A setting that applies from `first_period_number` on, also in every replay."""

    root_number: int  # of the versions that it applies to
    first_period_number: int
    name: LiveSettingName
    value: float | str  # for "ignore", the name of one column
    previous_value: float | None = None  # only for "negative_rate"


class PairedSums(BaseModel):
    """Sufficient statistics of the candidate and a reference on the same rows. All but the counts are weighted."""

    row_count: int
    positive_count: int
    weight: float
    positives: float
    candidate_loss: float
    reference_loss: float
    candidate_predicted: float  # the sum of the probabilities
    reference_predicted: float
    squared_deviation: float  # Σ w² (d − mean d)², for the rows' differences d in loss


class PeriodComparison(BaseModel):
    """The candidate against the served version and the baseline, on one period that neither had learned."""

    digest: int  # of the rows and, with `label_time`, of what is known of their labels
    candidate_number: int | None  # None if the rows were scored during training, just before they were learned
    is_open: bool = False  # whether its label window is open, so that the sums are those of the labels known so far
    served: PairedSums
    baseline: PairedSums | None  # on the rows that have a baseline prediction
    # Only in the last learned period: version `in_sample_number` itself against the served version.
    in_sample: PairedSums | None = None
    in_sample_number: int | None = None
