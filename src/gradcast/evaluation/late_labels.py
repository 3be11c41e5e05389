"""The `late_labels` entry of `results.json`."""

from typing import Literal

from pydantic import BaseModel

type DelayUnit = Literal["days", "hours", "minutes", "periods"]


class LateLabelSummary(BaseModel):
    """The label delays of a log, and what they cost the winning policy."""

    window: str
    open_periods: list[str]  # their labels are not final at the end of the log, so the verdict omits them
    positives: int  # known at the end of the log
    delay_unit: DelayUnit
    delays: list[float]  # ascending, from 0 to the window
    known_fractions: list[float]  # the fraction of positives that are known within each of `delays`
    median_delay: float
    p90_delay: float
    policy: str
    logloss: float  # on the scored periods that are closed
    immediate_logloss: float  # on the same periods, if every label were known at the end of its row's period
    cost: float  # logloss / immediate_logloss − 1

    def describe(self) -> str:
        """Return the sentences for the terminal and the report."""
        sentences = [
            f"Half of the positives are known {self._format_delay(self.median_delay)}, "
            f"and 90% {self._format_delay(self.p90_delay)}.",
            f"With every label known at once, the logloss of {self.policy} would be {self.immediate_logloss:.4f} "
            f"instead of {self.logloss:.4f}, so the delay costs {f'{self.cost:.2%}' if self.cost > 0 else 'nothing'}.",
        ]
        if self.open_periods:
            sentences.append(
                f"The periods from {self.open_periods[0]} on are left out of the verdict, because their "
                f"--label-window {self.window} is still open at the end of the log."
            )
        return " ".join(sentences if self.positives else sentences[1:])

    def _format_delay(self, delay: float) -> str:
        if not delay:
            return "at their row's own time"
        number = f"{round(delay, 1):g}" if delay >= 1 else f"{delay:.1g}"
        return f"within {number} {self.delay_unit.removesuffix('s') if number == '1' else self.delay_unit}"
