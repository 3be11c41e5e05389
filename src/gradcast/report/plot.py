"""Axes and plot primitives, shared by the report and the paper's figure.

Coordinates are percentages of the plot area, which Jinja templates write as inline SVG. No plotting library is used,
because the page must stay responsive, script-free and themed by CSS, and a library would be a heavy dependency.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from numpy.typing import ArrayLike

from gradcast.evaluation.formatting import format_number
from gradcast.evaluation.statistics import PairedTestResult
from gradcast.native.types import Float64Array

MAX_MARKER_COUNT = 40  # a longer series has no marker for each period
MAX_POINT_COUNT = 400  # a longer series is averaged into this many bins
_MIN_SPARKLINE_LIMIT = 0.05  # so that noise looks flat
_LABEL_HEIGHT = 7  # percent of the plot's height
_UNBREAKABLE_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d|--[a-z][a-z-]{0,30})")  # dates and options


def format_prose(text: str) -> Markup:
    """Escape `text`, and prevent line breaks at the hyphens of its dates and options."""
    return Markup(_UNBREAKABLE_PATTERN.sub(r'<span class="term">\1</span>', str(escape(text.replace("`", "")))))


def create_environment(package_name: str) -> Environment:
    """Return a Jinja environment for a package's `templates` directory. It escapes every interpolated value."""
    loader = PackageLoader(package_name)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, lstrip_blocks=True)
    environment.filters["prose"] = format_prose
    return environment


def compute_bin_means(values: ArrayLike, max_bin_count: int) -> Float64Array:
    """Return the means of at most `max_bin_count` consecutive bins along the first axis, ignoring NaN."""
    values = np.asarray(values, np.float64)
    offsets = np.unique(np.arange(max_bin_count) * len(values) // max_bin_count)
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(np.nan_to_num(values), offsets) / np.add.reduceat(~np.isnan(values), offsets, dtype=int)


def compute_sparkline_limit(fractions: Iterable[float | None]) -> float:
    """Return the top of the y axis."""
    return max([_MIN_SPARKLINE_LIMIT, *filter(None, fractions)])


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]  # value, label
    title: str = ""
    is_logarithmic: bool = False

    @classmethod
    def fit_linear(cls, values: ArrayLike, unit: str = "", title: str = "", min_step: float = 1e-6) -> Self:
        """Return an axis with round ticks that contains `values`. With `unit="%"`, the values are fractions."""
        low, high = float(np.nanmin(np.asarray(values))), float(np.nanmax(np.asarray(values)))
        raw_step = max((high - low) / 5, min_step)
        magnitude = 10.0 ** math.floor(math.log10(raw_step))
        step = magnitude * next(mantissa for mantissa in (1, 2, 5, 10) if mantissa * magnitude >= raw_step)
        first_index = math.floor(low / step)
        ticks = np.arange(first_index, max(math.ceil(high / step), first_index + 1) + 1) * step
        scale = 100 if unit == "%" else 1
        decimals = max(0, -math.floor(math.log10(step * scale) + 1e-9))
        labels = [format_number(tick * scale, f".{decimals}f") + unit if tick else "0" for tick in ticks]
        return cls(ticks[0], ticks[-1], list(zip(ticks, labels, strict=True)), title)

    @classmethod
    def fit_logarithmic(cls, values: Sequence[float], title: str) -> Self:
        """Return a log axis that contains `values`. Ticks are at least a fifth of it apart, to fit a phone screen."""
        low, high = min(values) / 2, max(values) * 2
        decades = math.log10(high / low)
        exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)), math.ceil(decades / 4))
        mantissas = (1, 2, 5) if decades < 1.2 else (1, 3) if decades < 2 else (1,)
        ticks = [mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas]
        return cls(low, high, [(tick, f"{tick:,g}") for tick in ticks if low <= tick <= high], title, True)

    @classmethod
    def fit_intervals(cls, intervals: Sequence[PairedTestResult]) -> Self:
        """Return an axis without ticks that contains 0 and `intervals`, with a margin."""
        bounds = [0, *(bound or 0 for interval in intervals for bound in (interval.mean, interval.low, interval.high))]
        margin = np.ptp(bounds) / 10 or 1
        return cls(min(bounds) - margin, max(bounds) + margin, [])

    def to_percent(self, values: ArrayLike) -> Float64Array:
        """Return the positions of `values`, from 0 at `low` to 100 at `high`."""
        transform = np.log if self.is_logarithmic else np.asarray
        return 100 * (transform(values) - transform(self.low)) / (transform(self.high) - transform(self.low))


@dataclass
class Marker:
    x: float  # percent, from the left
    y: float  # percent, from the top
    css_class: str
    tooltip: str
    label: str


@dataclass
class Plot:
    """Lines, bands and markers on two axes. Each `css_class` names classes of the style sheet."""

    x_axis: Axis
    y_axis: Axis
    description: str
    paths: list[tuple[str, str]] = field(default_factory=list)  # CSS classes, SVG path data
    markers: list[Marker] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)  # CSS class, name

    def add_line(self, xs: ArrayLike, ys: ArrayLike, css_class: str) -> None:
        """Add a polyline. Points with a NaN are omitted, and values outside the y axis are clipped."""
        self.paths.append((f"line {css_class}", self._format_path(xs, ys)))

    def add_band(self, xs: ArrayLike, lows: ArrayLike, highs: ArrayLike, css_class: str) -> None:
        outline = np.concatenate([xs, np.flip(xs)]), np.concatenate([lows, np.flip(highs)])
        self.paths.append((f"band {css_class}", self._format_path(*outline)))

    def add_marker(self, x: float, y: float, css_class: str, tooltip: str, label: str = "") -> None:
        position = float(self.x_axis.to_percent(x)), 100 - float(self.y_axis.to_percent(y))
        self.markers.append(Marker(*position, css_class, tooltip, label))

    def layout_labels(self) -> list[tuple[Marker, float]]:
        """Return each labelled marker with its label's y position in the margin, shifted so that none overlap."""
        markers = sorted((marker for marker in self.markers if marker.label), key=lambda marker: marker.y)
        offsets = np.arange(len(markers)) * min(_LABEL_HEIGHT, 100 / max(len(markers), 1))
        shifts = np.maximum.accumulate([marker.y for marker in markers] - offsets)
        return list(zip(markers, shifts.clip(max=100 - offsets.max(initial=0)) + offsets, strict=True))

    def _format_path(self, xs: ArrayLike, ys: ArrayLike) -> str:
        positions = zip(self.x_axis.to_percent(xs), 100 - self.y_axis.to_percent(ys).clip(0, 100), strict=True)
        points = [f"{x:.1f} {y:.1f}" for x, y in positions if not math.isnan(y)]
        return "M" + "L".join(points + points[-1:]) if points else ""  # the repeat makes a single point visible
