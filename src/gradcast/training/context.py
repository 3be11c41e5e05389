"""What all tuning trials and runs on one dataset share. It is sent to each worker process once."""

from dataclasses import dataclass
from functools import cached_property

from gradcast.training.dataset import EncodedDataset, PeriodStep
from gradcast.training.subsampling import subsample_steps

MAX_TUNED_FIELDS = 24  # those with the largest vocabularies; each costs at least two trials
_MAX_TRIAL_IDS = 2_000_000  # a warm-up with more feature ids is subsampled for tuning


@dataclass
class BacktestContext:
    dataset: EncodedDataset
    warmup: int  # this and the following are in periods
    season: int
    label_delay: int

    @property
    def tuning_indices(self) -> range:
        """The steps that a trial scores: the last two thirds of warm-up, if their labels are known when it ends."""
        return range(max(self.warmup // 3, 1 + self.label_delay), self.warmup - self.label_delay)

    @property
    def can_tune(self) -> bool:
        return any(self.dataset.row_counts[index] for index in self.tuning_indices)

    @cached_property
    def tuning_fields(self) -> tuple[str, ...]:
        last_period = self.dataset[self.tuning_indices[-1]].period
        return last_period.fields if last_period else ()

    @cached_property
    def trial_fraction(self) -> float:
        """The fraction of rows in a trial. A search on a large warm-up costs about one epoch, and two to confirm it."""
        stop = self.tuning_indices.stop
        id_count = sum(self.dataset.id_counts[:stop]) + sum(self.dataset.row_counts[:stop])
        expected_trial_count = 10 + 3 * min(len(self.tuning_fields), MAX_TUNED_FIELDS)
        return max(_MAX_TRIAL_IDS / id_count, 1 / expected_trial_count)

    @cached_property
    def trial_steps(self) -> list[PeriodStep]:
        return subsample_steps(self.dataset, self.tuning_indices.stop, self.trial_fraction)
