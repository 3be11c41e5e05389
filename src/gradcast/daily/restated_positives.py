"""Stop a job without --label-time whose restatements keep adding positives: each new period lacks its late ones."""

import math

from gradcast.daily.ingest import PeriodIngestor
from gradcast.errors import Stopped
from gradcast.store.journal import PeriodRecord

CHECK_NAME = "late_labels"
MIN_GAIN_FRACTION = 0.15  # of the positives that have become due since the previous gain
MIN_GAIN_COUNT = 5
MAX_GAIN_UPDATES = 2  # so that a correction passes, and so does a correction of that correction
MIN_MEMORY_PERIODS = 28  # extended to four seasons if those are longer
LATE_LABEL_ADVICE = (
    "For late labels, train a new model directory with --label-time COLUMN and --label-window DURATION, or with "
    "--label-delay PERIODS if the log does not say when a label became known"
)


def check_restated_positives(
    ingestor: PeriodIngestor, due_records: list[PeriodRecord], label_delay: int
) -> Stopped | None:
    """Record whether this update adds many positives to learned periods. If that keeps happening, block them."""
    summary = ingestor.transaction.catalog.conversions
    restated = [
        (learned, record)
        for record in due_records
        if (learned := ingestor.learned.get(record.period_number)) and learned.row_count and not record.override
        if record.period_number <= ingestor.journal[-1].period_number - label_delay
    ]
    if not restated or summary.allows_late_labels:
        return None
    last_number = ingestor.journal[-1].period_number
    first_number = last_number - max(MIN_MEMORY_PERIODS, 4 * ingestor.calendar.season)
    earlier_numbers = [number for number in summary.positive_gain_periods if first_number <= number < last_number]
    # Late rows bring their own positives, which bias nothing.
    gain = sum(
        record.positive_count - learned.positive_count * record.row_count / learned.row_count
        for learned, record in restated
    )
    added_row_count = sum(max(record.row_count - learned.row_count, 0) for learned, record in restated)
    positive_count = sum(record.positive_count for _, record in restated)
    noise = math.sqrt(positive_count * added_row_count / max(sum(record.row_count for _, record in restated), 1))
    period_count = min(last_number - earlier_numbers[-1], len(restated)) if earlier_numbers else 1
    gain_fraction = gain / max(positive_count * period_count / len(restated), 1)
    if gain_fraction < MIN_GAIN_FRACTION or gain < max(MIN_GAIN_COUNT, 3 * noise):
        return None
    summary.positive_gain_periods = [*earlier_numbers, last_number]
    if len(earlier_numbers) < MAX_GAIN_UPDATES:
        return None
    numbers = [record.period_number for _, record in restated]
    problem = (
        f"{len(earlier_numbers) + 1} updates have added many positives to periods that were already learned. This "
        f"one adds {gain:,.0f} positives to {ingestor.format_periods(numbers)}. Labels arrive late, so the newest "
        f"periods are learned with positives missing, and the model predicts too low. {LATE_LABEL_ADVICE}. "
        "To go on as before, pass --allow-late-labels once"
    )
    period = ingestor.pending[numbers[0]]
    period.blocked_state, period.failed_check, period.failure_message = "stopped", CHECK_NAME, problem
    return Stopped(problem, CHECK_NAME, ingestor.calendar.format_period(numbers[0]))
