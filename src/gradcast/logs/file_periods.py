"""Infers the periods of a log without a time column from the paths of its files."""

import logging
import re
from datetime import datetime
from pathlib import PurePath

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.logs.path_times import PathTime, find_path_time, is_time_component, split_partition
from gradcast.logs.sources import Source

_SHARD_SUFFIX = re.compile(r"(?<![a-z])(part|shard|chunk)[-_]?\d.*", re.IGNORECASE)
_NUMBERED_STEM = re.compile(r"(?:.*[-_])?(year|month|week|day|hour|period)[-_]?(\d+)", re.IGNORECASE)
_ADVICE = (
    "name the time column with --time. If there is none, put a date or a period number in each file's name, "
    "use --period file for one period per file, or use --split N for N periods per file"
)
logger = logging.getLogger("gradcast")


def infer_file_periods(sources: list[Source], settings: Settings) -> tuple[Settings, dict[str, datetime | int]]:
    """Return the settings with `period` or `time` resolved, and the date or number of each source, by source name."""
    if settings.split or settings.period == "file":
        return settings.replace(period="file"), {}
    if key := _find_date_key(sources[0]):
        logger.info("With no --time, the directories named %s=… give each row's time", key)
        return settings.replace(time=key), {}
    stems = {source.name: _get_period_stem(source) for source in sources}
    times = {source.name: time for source in sources if (time := _find_file_time(source))}
    # In 2024-03-01/day_1.csv and 2024-03-01/day_2.csv, the date is that of the export.
    is_export = set(times.values()) == {sources[0].directory_time} and all(
        map(_NUMBERED_STEM.fullmatch, stems.values())
    )
    if settings.period != "number" and len(times) == len(stems) and not is_export:
        logger.info("With no --time, the date in each file's path gives its period")
        if settings.period == "1d" and all(len(time.components) == 2 for time in times.values()):
            settings = settings.replace(period="1mo")
        return settings, {name: time.to_datetime(settings.period) for name, time in times.items()}
    numbers = {name: int(digits[-1]) for name, stem in stems.items() if (digits := re.findall(r"[0-9]{1,9}", stem))}
    are_numbers_distinct = len(set(numbers.values())) == len(set(stems.values()))
    has_dated_stem = any(find_path_time([stem]) for name, stem in stems.items() if _has_day(times.get(name)))
    if len(numbers) == len(sources) and are_numbers_distinct and not has_dated_stem:
        _check_nested_numbers(numbers)
        logger.info("With no --time, the number in each file's name is its period")
        return settings.replace(period="number"), dict(numbers)
    if len(sources) > 1 and not numbers and settings.period != "number" and not sources[0].is_table_file:
        logger.info("With no --time, each file is one period, in the order given")
        return settings.replace(period="file"), {}
    unnumbered_name = next((name for name in stems if name not in numbers), sources[0].name)
    raise InputError(f"{unnumbered_name}: {_ADVICE}")


def _find_date_key(source: Source) -> str | None:
    """Return the key of a partition whose value is a whole date, such as dt=2024-03-01."""
    time = source.directory_time
    if time and time.keys:
        parts = (part for part in source.directories if split_partition(part)[0])
        if any(_has_day(own := find_path_time([part])) and own and own.keys == time.keys[:1] for part in parts):
            return time.keys[0]
    return None


def _has_day(time: PathTime | None) -> bool:
    return time is not None and len(time.components) >= 3


def _find_file_time(source: Source) -> PathTime | None:
    """Return the time in the file's name, or else in its directories, which the name may refine: 2024/03/01.csv."""
    if source.table is not None:
        return None
    stem, directory_time = _get_file_stem(source), source.directory_time
    if _has_day(name_time := find_path_time([stem])) and name_time:
        is_refined = directory_time and directory_time.components[: len(name_time.components)] == name_time.components
        return directory_time if is_refined else name_time
    if match := _NUMBERED_STEM.fullmatch(stem):
        last_part = f"{match[1]}={match[2]}"
    else:
        last_part = stem if re.fullmatch(r"[0-9]{2}", stem) else ""
    time = find_path_time([*source.directories, last_part])
    if time and time.last_index == len(source.directories) and len(time.components) > 1:
        return time if _has_day(time) or last_part != stem or source.directories[-1].isdecimal() else None
    # A month alone does not date a file with a number of its own, such as 2024-03/clicks_7.csv.
    return directory_time if _has_day(directory_time) or not re.search(r"[0-9]", stem) else None


def _get_file_stem(source: Source) -> str:
    return _SHARD_SUFFIX.sub("", re.sub(r"(\.[A-Za-z]\w*)+$", "", PurePath(source.name).name))


def _get_period_stem(source: Source) -> str:
    """Return the part of the path that numbers the period: the file's stem, or its directory's name for a shard."""
    if source.table is not None or (source.is_table_file and not source.directories):
        return ""
    stem, parent = "" if source.is_table_file else _get_file_stem(source), "".join(source.directories[-1:])
    return stem if stem or not re.search(r"\d$", parent) else parent


def _check_nested_numbers(numbers: dict[str, int]) -> None:
    """Raise an InputError if one number stands for two times, as in month=03/day=01 and month=04/day=01."""
    first_files: dict[int, tuple[str, list[str]]] = {}
    for name, number in numbers.items():
        components = list(filter(is_time_component, PurePath(name).parts[:-1]))
        first_name, first_components = first_files.setdefault(number, (name, components))
        if components != first_components:
            raise InputError(f"{first_name} and {name} have no whole date and would both be period {number}; {_ADVICE}")
