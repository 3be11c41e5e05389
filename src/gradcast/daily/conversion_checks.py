"""The gate's checks of the conversions that arrive for periods that are already learned: too many, or none."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median

import numpy as np
from scipy.special import expit, logit

from gradcast.daily.gate import MIN_HISTORY_LENGTH
from gradcast.daily.gate_statistics import MIN_EVIDENCE, GateFailure, compute_binomial_kl, compute_prediction_margin
from gradcast.daily.ingest import PeriodIngestor
from gradcast.errors import Stopped
from gradcast.features.label_times import get_end_timestamp
from gradcast.logs.time.period_ranges import format_period_options
from gradcast.native.types import Int64Array
from gradcast.policies.delayed_feedback import DelayedFeedback
from gradcast.store.journal import PeriodRecord

CHECK_NAME = "conversions"
MIN_ODDS_RATIO = 2  # the smallest increase in a period's estimated final odds that fails
MIN_POSITIVE_COUNT = 30  # all within their own period, from which late conversions count as missing
_MAX_RATE = 0.99


@dataclass(frozen=True)
class PeriodArrivals:
    """The conversions that have been delivered for one learned period."""

    learned_count: int  # those that the head version has
    label_numbers: Int64Array  # (positive_count,) the period that contains each label time
    timestamps: Int64Array  # a sample of the rows' times


@dataclass
class InputSummary:
    """What the input of one update has."""

    period_numbers: set[int] = field(default_factory=set)
    labeled_numbers: set[int] = field(default_factory=set)  # the periods that have a label time
    has_feed: bool = False


class ConversionGate:
    """Compares `arrivals`, by period number, with what the head version's `policy` expects."""

    def __init__(self, ingestor: PeriodIngestor, policy: DelayedFeedback, arrivals: dict[int, PeriodArrivals]) -> None:
        self._ingestor = ingestor
        self._arrivals = arrivals
        self._delays = policy.estimate_delays()
        self._dispersion = max(policy.dispersion, 1)
        self._last_number = ingestor.journal[-1].period_number
        self._open_numbers = {ingestor.journal[index].period_number for index in policy.get_open_indices()}

    def check_excess(self, end_number: int, accepted_numbers: Collection[int]) -> None:
        """Raise Stopped if the conversions through `end_number` imply an outlying final rate for a learned period."""
        journal = self._ingestor.journal
        records = [record for record in journal if record.row_count][-MIN_HISTORY_LENGTH:]
        log_odds = [self._estimate_log_odds(record) for record in records if self._can_estimate(record)]
        if len(log_odds) < 3:
            return
        margin = max(compute_prediction_margin(log_odds), math.log(MIN_ODDS_RATIO))
        problems = {}
        for number, arrivals in self._arrivals.items():
            record, count = self._ingestor.learned[number], int((arrivals.label_numbers <= end_number).sum())
            is_lag_observed = end_number - number <= self._last_number - journal[0].period_number
            has_new_lag = number in self._open_numbers and end_number > self._last_number and not is_lag_observed
            if count <= arrivals.learned_count or number in accepted_numbers or has_new_lag:
                continue
            level = max(median(log_odds), self._estimate_log_odds(record))
            fraction = self._compute_known_fraction(number, end_number)
            evidence = compute_binomial_kl(count, record.row_count, expit(level) * fraction) / self._dispersion
            if count > record.row_count * fraction * expit(level + margin) and evidence > 2 * MIN_EVIDENCE:
                expected_count = record.row_count * fraction * expit(level)
                problems[number] = (
                    f"{count:,} positives in {record.row_count:,} rows; expected about {expected_count:,.0f}"
                )
        if problems:
            calendar = self._ingestor.calendar
            name = calendar.format_period(min(problems))
            raise Stopped(
                f"the gate stopped the conversions of {self._ingestor.format_periods(problems)} at its check "
                f'"{CHECK_NAME}": {name} would have {problems[min(problems)]}. Nothing was stored. Pass corrected '
                "conversions, withdraw those of an earlier feed with --drop-labels, or pass the input again with "
                f"{format_period_options('accept', problems, calendar)}",
                CHECK_NAME,
                name,
            )

    def check_missing(self, number: int, input_summary: InputSummary, feed_count: int | None) -> GateFailure | None:
        """Fail if the open periods lack the conversions that are dated in the new period `number`.

        Args:
            number: The first period that the head version has not learned.
            input_summary: The input of this update.
            feed_count: The feeds' conversions that are dated in that period, or None if no feed was ever passed.
        """
        open_numbers = self._open_numbers & self._arrivals.keys()
        delivery_periods = self._ingestor.transaction.catalog.conversions.delivery_periods
        restated_numbers = {past for past in open_numbers if delivery_periods.get(past, past) >= number}
        absent_numbers = open_numbers - input_summary.labeled_numbers
        if not feed_count:
            absent_numbers -= restated_numbers
        if not absent_numbers or any((self._arrivals[past].label_numbers >= number).any() for past in absent_numbers):
            return None
        names = self._ingestor.format_periods(absent_numbers)
        expected_count = self._estimate_arrival_count(absent_numbers, number)
        is_improbable = expected_count / self._dispersion > MIN_EVIDENCE
        problem = f"none of its conversions is for a row of {names}, whose --label-window is open"
        problem += f"; expected about {expected_count:,.0f}" if is_improbable else ""
        if is_improbable and (feed_count or 0) >= MIN_EVIDENCE:
            advice = f"The feeds have {feed_count:,} for this period: check that their ids are written as in the rows"
            return GateFailure(CHECK_NAME, f"{problem}. {advice}, including leading zeros")
        # One period may have been delivered with the next only because a file spans their boundary.
        is_short_export = len(restated_numbers) > 1 or bool(open_numbers & input_summary.labeled_numbers)
        is_incomplete = feed_count is None and (is_short_export or self._has_only_own_conversions(open_numbers))
        if input_summary.has_feed or not (is_improbable or is_incomplete):
            return None
        advice = f"Pass the rows of {names} again with their current label times, or a feed with --labels"
        return GateFailure(CHECK_NAME, f"{problem}. {advice}")

    def _has_only_own_conversions(self, open_numbers: set[int]) -> bool:
        """Return whether no conversion was ever later than its row's period, as if no period was ever restated."""
        lags = np.concatenate([arrivals.label_numbers - number for number, arrivals in self._arrivals.items()])
        return len(open_numbers) > 1 and len(lags) >= MIN_POSITIVE_COUNT and not lags.any()

    def _estimate_arrival_count(self, numbers: set[int], end_number: int) -> float:
        """Return how many conversions of the periods `numbers` are expected within the period `end_number`."""
        row_counts = np.array([self._ingestor.learned[number].row_count for number in numbers])
        known_counts, previous_counts, current_counts = (
            row_counts @ [self._compute_known_fraction(number, end) for number in numbers]
            for end in (self._last_number, end_number - 1, end_number)
        )
        rate = sum(self._arrivals[number].learned_count for number in numbers) / known_counts
        return float(rate * (current_counts - previous_counts))

    def _can_estimate(self, record: PeriodRecord) -> bool:
        return record.period_number in self._arrivals or record.period_number not in self._open_numbers

    def _estimate_log_odds(self, record: PeriodRecord) -> float:
        """Return the log odds of a period's final label rate, from the labels that the head version has."""
        count, fraction = record.known_positive_count or 0, 1.0
        if arrivals := self._arrivals.get(record.period_number):
            count = arrivals.learned_count
            fraction = self._compute_known_fraction(record.period_number, self._last_number)
        return float(logit(min((count + 0.5) / (record.row_count * fraction + 1), _MAX_RATE)))

    def _compute_known_fraction(self, number: int, end_number: int) -> float:
        now = get_end_timestamp(self._ingestor.calendar, end_number)
        return float(self._delays.compute_known_fractions(self._arrivals[number].timestamps, now).mean())
