import pytest

from gradcast import Settings
from gradcast.features.label_times import count_open_periods, find_closing_period, find_last_closed_period
from gradcast.logs import Calendar


@pytest.mark.parametrize(
    ("period", "window", "timezone", "expected_counts"),
    [
        ("1d", "7d", "UTC", {7}),
        ("1d", "12h", "UTC", {1}),
        ("1d", "7d", "America/New_York", {7}),
        ("12h", "7d", "America/New_York", {14, 15}),  # a week that loses an hour to daylight saving
        ("1w", "30d", "UTC", {5}),
        ("1mo", "30d", "UTC", {1, 2}),
        ("4h", "1d", "UTC", {6}),
    ],
)
def test_closing_periods_are_consistent(period, window, timezone, expected_counts):
    settings = Settings(period=period, timezone=timezone, label_time="known", label_window=window)
    first_number = Calendar(settings).parse_period("2024-02-20")
    counts = set()
    for number in range(first_number, first_number + 40):
        closing_number = find_closing_period(settings, number)
        assert find_last_closed_period(settings, closing_number - 1) < number
        assert find_last_closed_period(settings, closing_number) >= number
        counts.add(closing_number - number)
    assert counts == expected_counts
    assert max(counts) <= count_open_periods(settings) <= max(counts) + (timezone != "UTC")
