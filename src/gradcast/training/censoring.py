"""Steps as they appeared before all of their labels were known, for tuning and for the gate."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradcast.features.label_times import LabelTimes
from gradcast.native.types import Float32Array
from gradcast.policies.delayed_feedback import KnownFractions, censor_rows
from gradcast.policies.delayed_feedback.delay_distribution import Positives
from gradcast.policies.delayed_feedback.known_fractions import LagHistogram
from gradcast.training.dataset import EncodedDataset, PeriodStep


def get_label_times(step: PeriodStep) -> LabelTimes:
    """Return the label times of a step that was encoded with `label_time`."""
    assert step.period is not None and step.period.label_times is not None
    return step.period.label_times


def count_known_positives(step: PeriodStep) -> int:
    """Return the number of the step's positives that are known at the end of its period."""
    label_times = get_label_times(step)
    return int(np.count_nonzero(label_times.get_known_labels(label_times.end_timestamp)))


def censor_step(step: PeriodStep, delays: KnownFractions, logits: Float32Array | None = None) -> PeriodStep:
    """Return a step whose `rows` are `censor_rows` at the end of its period. Their metrics estimate the final ones."""
    label_times = get_label_times(step)
    return replace(step, scoring_rows=censor_rows(step.rows, label_times, label_times.end_timestamp, delays, logits))


def iter_positives(dataset: EncodedDataset, step_count: int) -> Iterator[Positives]:
    """Yield the positives of each of the first `step_count` steps."""
    for step in map(dataset.__getitem__, range(step_count)):
        assert step.period is not None
        yield Positives.from_label_times(get_label_times(step), step.period.rows.sample_weights)


def censor_dataset(dataset: EncodedDataset, step_count: int) -> EncodedDataset:
    """Return the first `step_count` steps as they were known after the last of them, or `dataset` without label times.

    The result has no label times, so a tuning trial learns each period once, instead of once per period of its window.
    """
    last_period = dataset[step_count - 1].period
    if last_period is None or last_period.label_times is None:
        return dataset
    now = last_period.label_times.end_timestamp
    histogram = LagHistogram.from_settings(last_period.label_times.settings)
    for positives in iter_positives(dataset, step_count):
        histogram.add_period(positives, now)
    delays = histogram.estimate_fractions()
    censored = EncodedDataset()
    for step in map(dataset.__getitem__, range(step_count)):
        assert step.period is not None
        rows = censor_rows(step.period.rows, get_label_times(step), now, delays)
        censored.append(replace(step, period=replace(step.period, rows=rows, label_times=None)))
    return censored
