"""Format quantities and dates for verdicts, the terminal and the reports."""

from gradcast.config.log import PERIOD_PATTERN
from gradcast.evaluation.statistics import PairedTestResult

_UNIT_NAMES = {"m": "minute", "h": "hour", "d": "day", "w": "week", "mo": "month"}


def format_percent(fraction: float, sign: str = "") -> str:
    """Format with one or two decimals, or up to four where a small fraction would round to 0."""
    size = abs(fraction)
    decimals = 1 if size >= 0.1 else 2 if size >= 1e-4 or not size else 3 if size >= 1e-5 else 4
    return format_number(fraction, f"{sign}.{decimals}%")


def format_count(count: int, noun: str) -> str:
    """Return "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def describe_change(gain: PairedTestResult, reference: str | None = None) -> str:
    """Return a gain as a change of the logloss, such as "1.20% lower (95% interval 0.80% to 1.60%)"."""
    assert gain.mean is not None
    change = f"{format_percent(abs(gain.mean))} {'lower' if gain.mean >= 0 else 'higher'}"
    change += f" than that of {reference}" if reference else ""
    if gain.low is None or gain.high is None:
        return change
    low, high = (gain.low, gain.high) if gain.mean >= 0 else (-gain.high, -gain.low)
    return f"{change} (95% interval {format_percent(low)} to {format_percent(high)})"


def format_date(start: str) -> str:
    """Return a period's ISO start time without seconds and UTC offset."""
    return start[:16].replace("T", " ") if "T" in start else start


def format_number(value: float | None, format_spec: str) -> str:
    """Format `value` with a typographic minus sign, or return a dash for None."""
    return "–" if value is None else format(value, format_spec).replace("-", "−")


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def format_milliseconds(seconds: float) -> str:
    return format_seconds(1000 * seconds).replace(" s", " ms")


def format_bytes(byte_count: int) -> str:
    """Format in decimal units, with at least two significant digits."""
    scale, unit = (1e9, "GB") if byte_count >= 1e9 else (1e6, "MB") if byte_count >= 1e6 else (1e3, "kB")
    return f"{byte_count / scale:,.{int(byte_count < 10 * scale)}f} {unit}"


def parse_period_length(period: str) -> tuple[int, str]:
    """Return the count and unit of a `period` setting: `4h` is (4, "hour"), and `file` is (1, "period")."""
    match = PERIOD_PATTERN.fullmatch(period)
    return (int(match[1]), _UNIT_NAMES[match[2]]) if match else (1, "period")


def format_duration(period_count: int, period: str) -> str:
    """Return a number of periods in calendar units: 6 periods of `4h` are "24 hours"."""
    units_per_period, unit = parse_period_length(period)
    return format_count(period_count * units_per_period, unit)


def format_cadence(period: str) -> str:
    """Return a `period` setting in words: "every day", "every 4 hours"."""
    return f"every {format_duration(1, period).removeprefix('1 ')}"
