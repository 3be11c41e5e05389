"""What the catalog records about late labels. The conversions themselves are in the files of `store.conversions`."""

from pydantic import BaseModel


class ConversionCounts(BaseModel):
    """The `conversions` key of `gradcast status --json`. All but `too_late` count the distinct entries of feeds."""

    matched: int = 0  # within the window of a row
    pending: int = 0  # without a row so far, and dated after the last learned period
    unmatched: int = 0  # without a row, although their period is learned
    past_window: int = 0
    too_late: int = 0  # within the window, but delivered when no version could learn their period again

    @property
    def total(self) -> int:
        return sum(self.model_dump().values())

    def describe(self) -> str:
        return (
            f"{self.matched:,} matched, {self.pending:,} waiting for their row, {self.unmatched:,} unmatched, "
            f"{self.past_window:,} past the window, {self.too_late:,} delivered too late"
        )


class ConversionSummary(BaseModel):
    counts: ConversionCounts = ConversionCounts()
    too_late_counts: dict[int, int] = {}  # by the period number of the rows
    # Version number → the first period that late conversions made it replay. A rollback needs a start before that.
    replay_periods: dict[int, int] = {}
    # Period number → the latest period whose rows the directory had when that period was last delivered.
    delivery_periods: dict[int, int] = {}
    synced_version: int | None = None  # a version that is known to have every stored conversion that it can have
    # Without --label-time: the last learned period at each recent update whose restatements added many positives.
    positive_gain_periods: list[int] = []
    allows_late_labels: bool = False
