"""Finds the date or time that a file's directories and name encode."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import unquote

from gradcast.config import normalize_column_name

_DATE = re.compile(
    r"(?<!\d)((?:19|20)\d\d)([-_./]?)(\d\d)\2(\d\d)(?:[-_T /]?(\d\d)(?:[-_:]?(\d\d)(?:[-_:]?\d\d)?)?)?(?!\d)"
)
_YEAR_MONTH = re.compile(r"((?:19|20)\d\d)(?:[-_.]?(0[1-9]|1[0-2]))?")
_PARTITION = re.compile(r"([\w .-]+)=([^=]*)")
_KEY_PATTERNS = [  # the partition keys of year, month, day, hour and minute, such as `event_hour`
    re.compile(rf"(?:.*[_ .-])?(?:{names})")
    for names in ("year|yr|yyyy|y|ym", "month|mon|mo|mm|m", "day|dd|d|dt|date", "hour|hr|hh|h", "minute|min|mi|mm|m")
]


@dataclass(frozen=True)
class PathTime:
    components: tuple[int, ...]  # year and month, then day, hour and minute as far as the path has them
    keys: tuple[str, ...] = ()  # normalized keys of the `key=value` directories that hold components
    last_index: int = 0  # index of the last path part that holds a component

    def to_datetime(self, period: str = "1m") -> datetime:
        """Return the start of the time, without the time of day unless `period` is in hours or minutes."""
        year, month, day, hour, minute = self.components + (1, 1, 1, 0, 0)[len(self.components) :]
        return datetime(year, month, day, hour, minute) if period.endswith(("h", "m")) else datetime(year, month, day)


def split_partition(directory_name: str) -> tuple[str | None, str]:
    """Return the key and the decoded value of `key=value`, or None and the name itself."""
    match = _PARTITION.fullmatch(directory_name)
    return (match[1], unquote(match[2])) if match else (None, directory_name)


def is_time_component(directory_name: str) -> bool:
    """Return whether the name is a bare number or a partition such as month=03."""
    key, value = split_partition(directory_name)
    return value.isdecimal() and (key is None or any(pattern.fullmatch(key.lower()) for pattern in _KEY_PATTERNS))


def find_path_time(parts: Sequence[str]) -> PathTime | None:
    """Return the innermost time in path parts such as 2024/03/01/13, dt=2024-03-01/hour=13 or year=2024/month=3."""
    for index in reversed(range(len(parts))):
        key, value = split_partition(parts[index])
        if match := _DATE.match(value) if key else _DATE.search(value):
            components = [int(group) for group in match.group(1, 3, 4, 5, 6) if group]
        elif (match := _YEAR_MONTH.fullmatch(value)) and _can_hold_component(key, 1 if match[2] else 0):
            components = [int(group) for group in match.groups() if group]
        else:
            continue
        time = _extend_time(PathTime(tuple(components), _to_key_tuple(key), index), parts)
        if len(time.components) > 1 and _is_valid(time):
            return time
    return None


def _extend_time(time: PathTime, parts: Sequence[str]) -> PathTime:
    """Append the finer components in the later parts. Other partitions, such as country=US, may lie between them."""
    for index in range(time.last_index + 1, len(parts)):
        key, value = split_partition(parts[index])
        is_component = re.fullmatch(r"[0-9]{1,2}", value) and _can_hold_component(key, len(time.components))
        if is_component and (key or index == time.last_index + 1):
            extended = PathTime((*time.components, int(value)), time.keys + _to_key_tuple(key), index)
            if not _is_valid(extended):
                break
            time = extended
    return time


def _can_hold_component(key: str | None, component_index: int) -> bool:
    return component_index < len(_KEY_PATTERNS) and (
        not key or bool(_KEY_PATTERNS[component_index].fullmatch(key.lower()))
    )


def _to_key_tuple(key: str | None) -> tuple[str, ...]:
    return (normalize_column_name(key),) if key else ()


def _is_valid(time: PathTime) -> bool:
    try:
        time.to_datetime()
    except ValueError:
        return False
    return True
