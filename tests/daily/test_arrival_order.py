"""Any sequence of rows, conversions, overrides, promotions and rollbacks ends in the model that its final rows give.

`python -m tests.daily.test_arrival_order COUNT [FIRST_SEED]` runs more sequences than the test does.
"""

import logging
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast import InputError, Stopped
from tests.daily import conversion_log
from tests.daily.simulated_days import OPTIONS, format_day

DAY_COUNT = 8
ROWS_PER_DAY = 12
OPERATION_COUNT = 9
FIRST_TIME = np.datetime64(format_day(0), "us")


def build_rows(labels_by_day):
    """Return the rows for {day: {row index: label}}. A day's last row index is at its last second."""
    rows = [(day, index, label) for day, labels in labels_by_day.items() for index, label in labels.items()]
    days, indices, labels = np.array(rows).T
    seconds = days * 86_400 + (indices + 1) * 86_400 // ROWS_PER_DAY - 1
    times = FIRST_TIME + seconds.astype("timedelta64[s]")
    return pl.DataFrame({"time": times, "label": labels, "item": [f"item{index % 3}" for index in indices + days]})


def get_head_number(status):
    """Return the number of the version that updates continue from."""
    return (status["candidate"] or status)["version"]


def list_rollback_targets(status, retain):
    """Return the versions other than the head whose later rows are stored. A served or promoted one may be older."""
    numbers = [version["version"] for version in status["versions"]]
    return [number for number in numbers[-retain:] if number != get_head_number(status)]


def promote_version(directory, status, rng):
    """Promote the candidate or any other version, and check that only the served version changes."""
    number = (
        get_head_number(status) if rng.random() < 0.7 else int(rng.choice([v["version"] for v in status["versions"]]))
    )
    promoted = gradcast.promote(directory, number, retain_promoted=1)
    assert (promoted["version"], get_head_number(promoted)) == (number, get_head_number(status))
    assert promoted["waiting"] == status["waiting"]
    return promoted


def run_random_operations(machine, weights):
    probabilities = np.array(list(weights.values())) / sum(weights.values())
    for index in machine.rng.choice(len(weights), OPERATION_COUNT, p=probabilities):
        list(weights)[index]()
        assert len(machine.status["versions"]) <= machine.retain + 4  # a replay start, the head, served and promoted


class DailyJobMachine:
    """Applies random operations to a model directory, and tracks the rows that it must end up having learned."""

    def __init__(self, directory, seed):
        self.directory = directory
        self.rng = np.random.default_rng(seed)
        self.options = OPTIONS | {"policy": "iu", "threads": 1, "label_delay": int(seed % 5 == 4)}
        self.retain = int(self.rng.choice([2, 3, 7]))
        self.history = []  # the operations so far, for failure messages
        self.expected = {}  # day → {row index: label}; empty if the day is skipped
        self.expected_by_version = {}  # version number → `expected` for the days that it has learned
        self.earlier_labels = {}  # day → its labels before its last restatement
        self.served_rows = {}
        self.status = None
        self.deliver_days(day_count=2)

    def draw_labels(self, indices):
        return {int(index): int(self.rng.integers(2)) for index in indices}

    def draw_day(self, days):
        return int(self.rng.choice(list(days)[-4:]))

    def get_delivered_days(self):
        return [day for day, labels in sorted(self.expected.items()) if labels]

    def get_waiting_days(self, *states):
        names = {period["start"] for period in self.status["waiting"] if period["state"] in states}
        return [day for day in range(DAY_COUNT) if format_day(day) in names]

    def get_served_rows(self):
        return self.expected_by_version[get_head_number(self.status)]

    def update(self, labels_by_day=None, changes=None, **arguments):
        """Call `update`, and apply `changes` to the expected rows unless they are rejected as too old."""
        arguments["promote"] = not self.status or self.rng.random() < 0.6
        self.history.append((labels_by_day, arguments))
        served_number = self.status and self.status["version"]
        rows = build_rows(labels_by_day) if labels_by_day else None
        changes = changes or {}
        try:
            self.status = gradcast.update(
                self.directory, rows, gate=False, retain=self.retain, **arguments | self.options
            )
        except Stopped:
            self.status = gradcast.status(self.directory)
        except InputError as error:
            assert "can be retrained only from" in str(error)
            assert changes and set(changes).isdisjoint(self.get_waiting_days("undone")), "an undone day is unlearnable"
            is_rolled_back = any(entry[0] == "rollback" for entry in self.history)
            assert is_rolled_back or min(changes) < len(self.status["periods"]) - self.retain
            return False
        assert arguments["promote"] or self.status["version"] == served_number
        self.expected = self.expected | changes
        self.record_versions()
        return True

    def record_versions(self):
        """A new version has learned the expected rows, except for the changes that are still waiting."""
        waiting_days = self.get_waiting_days("undone", "queued", "unfinished")
        for version in self.status["versions"]:
            if version["version"] not in self.expected_by_version:
                days = [day for day in range(DAY_COUNT) if format_day(day) <= version["delivered_through"]]
                rows = {day: (self.served_rows if day in waiting_days else self.expected)[day] for day in days}
                self.expected_by_version[version["version"]] = rows
        self.served_rows = self.get_served_rows()

    def deliver_days(self, day_count=None):
        """Deliver new days: alone, in a growing log, without their late rows, or with the last one unfinished."""
        first_day = max(self.expected, default=-1) + 1
        days = range(first_day, min(first_day + (day_count or self.rng.integers(1, 3)), DAY_COUNT))
        kind = "whole" if day_count else self.rng.choice(["whole", "growing", "sparse", "partial"])
        indices = {"sparse": [0, 1, 3, 4, 6, 8, 9, 11], "partial": range(5)}.get(kind, range(ROWS_PER_DAY))
        new_days = {day: self.draw_labels(indices) for day in days}
        if new_days:
            self.update(self.expected | new_days if kind == "growing" else new_days, new_days)

    def deliver_late_rows(self):
        """Add a day's missing rows, with one restated row, or in a new export that has lost a row."""
        days = [day for day in self.get_delivered_days() if len(self.expected[day]) < ROWS_PER_DAY]
        if days:
            day = self.draw_day(days)
            known = self.expected[day]
            late = self.draw_labels(index for index in range(ROWS_PER_DAY) if index not in known)
            repeated = [{}, {1: 1 - known[1]}, {index: known[index] for index in known if index != 3}]
            rows = late | repeated[self.rng.integers(3)]
            self.earlier_labels.pop(day, None)
            self.update({day: rows}, {day: known | rows}, again="add")

    def restate_day(self):
        """Deliver a day with new labels, or with those that it had before its last restatement."""
        day = self.draw_day(self.get_delivered_days())
        known = self.expected[day]
        labels = self.earlier_labels.pop(day, None)
        if not labels or day < len(self.status["periods"]) - self.retain:  # too old: earlier labels would be ignored
            labels = self.draw_unused_labels(day)
        is_blocked = day in self.get_waiting_days("undone")
        if self.update({day: labels}, {day: labels}) and not is_blocked:
            self.earlier_labels[day] = known

    def draw_unused_labels(self, day):
        used = [rows.get(day) for rows in self.expected_by_version.values()] + [self.expected[day]]
        used += [entry[0].get(day) for entry in self.history if isinstance(entry[0], dict)]
        while (labels := self.draw_labels(self.expected[day])) in used:
            pass
        return labels

    def skip_day(self):
        if len(days := self.get_delivered_days()) > 2:
            day = self.draw_day(days[1:])
            self.earlier_labels.pop(day, None)
            self.update(changes={day: {}}, skip=format_day(day))

    def drop_change(self):
        """Drop an undone change to a day that the served version has learned."""
        if days := [day for day in self.get_waiting_days("undone") if day in self.served_rows]:
            day = self.draw_day(days)
            self.update(changes={day: self.served_rows[day]}, drop=format_day(day))

    def accept_day(self):
        if days := self.get_waiting_days("undone"):
            self.update(accept=format_day(self.draw_day(days)))

    def roll_back(self):
        """Serve any other version. That cancels the served version's skips of the days that it has learned."""
        if numbers := list_rollback_targets(self.status, self.retain):
            number = int(self.rng.choice(numbers))
            self.history.append(("rollback", number))
            waiting_days = self.get_waiting_days("undone", "queued", "unfinished")
            self.status = gradcast.rollback(self.directory, number)
            skipped_days = [day for day, rows in self.served_rows.items() if not rows and day not in waiting_days]
            self.served_rows = self.get_served_rows()
            self.expected |= {day: self.served_rows[day] for day in skipped_days if day in self.served_rows}
            self.earlier_labels.clear()

    def promote(self):
        self.status = promote_version(self.directory, self.status, self.rng)
        self.history.append(("promote", self.status["version"]))

    def run_operations(self):
        operations = {
            self.deliver_days: 4, self.deliver_late_rows: 2, self.restate_day: 4, self.skip_day: 1,
            self.roll_back: 3, self.drop_change: 1, self.accept_day: 2, self.promote: 2,
        }  # fmt: skip
        run_random_operations(self, operations)

    def assert_final_model(self, reference_directory):
        """Accept every undone day and deliver one more, then compare with a fresh directory."""
        last_day = {max(self.expected) + 1: self.draw_labels(range(ROWS_PER_DAY))}
        accepted = [format_day(day) for day in self.get_waiting_days("undone")]
        rows = build_rows(self.expected | last_day)
        actual = gradcast.update(self.directory, build_rows(last_day), accept=accepted, gate=False, threads=1)
        expected = gradcast.update(reference_directory, rows, gate=False, **self.options)
        assert actual["waiting"] == []
        for key in ("rows", "label_rate"):
            assert [period[key] for period in actual["periods"]] == [period[key] for period in expected["periods"]]
        scores = (
            gradcast.Learner.load(path, threads=1).predict(rows) for path in (self.directory, reference_directory)
        )
        np.testing.assert_array_equal(*scores)


class ConversionMachine:
    """Delivers rows and their conversions by random routes, late and repeatedly, between promotions and rollbacks."""

    def __init__(self, directory, seed):
        self.directory = directory
        self.rng = np.random.default_rng(seed)
        self.retain = int(self.rng.choice([2, 3, 7]))
        self.log = conversion_log.build_log(ROWS_PER_DAY)
        self.history = []
        self.end_day = 3  # the rows of earlier days are delivered
        self.fed_day = 3  # and so are the conversions of earlier days
        self.status = None
        self.update(self.export_rows(0, 3))

    def export_rows(self, first_day, known_day):
        return conversion_log.export_rows(first_day, self.end_day, known_day, self.log)

    def get_feed(self, first_day, end_day):
        return self.log.filter(conversion_log.is_in_days("bought_at", first_day, end_day)).select("id", "bought_at")

    def update(self, rows=None, **arguments):
        """Call `update`; in some runs, first with a failure at a random sync, as if the process were killed."""
        arguments = {"promote": not self.status or self.rng.random() < 0.6} | arguments
        self.history.append((self.end_day, rows is not None and len(rows), list(arguments), arguments["promote"]))
        arguments |= conversion_log.OPTIONS | {"gate": False, "retain": self.retain}
        if self.status and self.rng.random() < 0.2:
            with conversion_log.fail_at_sync(int(self.rng.integers(8))), suppress(Stopped):
                gradcast.update(self.directory, rows, **arguments)
        with suppress(Stopped):
            gradcast.update(self.directory, rows, **arguments)
        served_number = self.status and self.status["version"]
        self.status = gradcast.status(self.directory)
        assert arguments["promote"] or self.status["version"] == served_number

    def deliver_day(self):
        """Deliver the next day, with every conversion up to its start or its end, by either route."""
        if self.end_day < conversion_log.DAY_COUNT - 2:
            self.end_day += 1
            known_day = max(self.end_day - int(self.rng.integers(2)), self.fed_day)
            if self.rng.random() < 0.5:
                self.update(self.export_rows(self.fed_day - conversion_log.WINDOW_DAYS, known_day))
            else:
                self.update(self.export_rows(self.end_day - 1, 0), labels=self.get_feed(self.fed_day, known_day))
            self.fed_day = known_day

    def deliver_feed(self):
        """Deliver a feed that overlaps earlier ones, and may include conversions of rows that are yet to come."""
        end_day = max(self.end_day + int(self.rng.integers(2)), self.fed_day)
        self.update(labels=self.get_feed(int(self.rng.integers(self.fed_day + 1)), end_day))
        self.fed_day = end_day

    def deliver_old_export(self):
        self.update(self.export_rows(self.end_day - 2, self.end_day - 1))

    def withdraw_wrong_feed(self):
        rows = self.log.filter(conversion_log.is_in_days("time", self.end_day - 2, self.end_day))
        feed = rows.select("id", bought_at="time").sample(3, seed=self.end_day)
        self.update(labels=feed)
        self.update(drop_labels=feed)

    def promote(self):
        self.status = promote_version(self.directory, self.status, self.rng)
        self.history.append(("promote", self.status["version"]))

    def roll_back(self):
        if numbers := list_rollback_targets(self.status, self.retain):
            self.history.append(("rollback", int(self.rng.choice(numbers))))
            self.status = gradcast.rollback(self.directory, self.history[-1][1])
            if self.rng.random() < 0.5:
                self.accept_days()

    def accept_days(self):
        self.update(accept=[period["start"] for period in self.status["waiting"] if period["state"] == "undone"])

    def run_operations(self):
        operations = {
            self.deliver_day: 8, self.deliver_feed: 2, self.deliver_old_export: 1, self.withdraw_wrong_feed: 1,
            self.promote: 2, self.roll_back: 3,
        }  # fmt: skip
        run_random_operations(self, operations)

    def assert_final_model(self, _):
        self.accept_days()
        self.end_day += 1
        self.update(self.export_rows(self.end_day - 1, 0), labels=self.get_feed(self.fed_day, 99), promote=True)
        assert (self.status["waiting"], self.status["conversions"]["too_late"]) == ([], 0)
        conversion_log.assert_learned(self.directory, self.end_day, self.log)


@pytest.mark.parametrize(
    ("seed", "machine_class"),
    [*((seed, DailyJobMachine) for seed in (0, 1, 2, 24)), *((seed, ConversionMachine) for seed in (0, 1, 13))],
)
def test_random_operations_give_the_model_of_the_final_rows(tmp_path, seed, machine_class):
    machine = machine_class(tmp_path / "model", seed)
    try:
        machine.run_operations()
        machine.assert_final_model(tmp_path / "reference")
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}, retain {machine.retain}:", *map(str, machine.history)]))
        raise


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sequence_count, first_seed = map(int, [*sys.argv[1:], 0][:2])
    for seed in range(first_seed, first_seed + sequence_count):
        for machine_class in (DailyJobMachine, ConversionMachine):
            with tempfile.TemporaryDirectory() as directory:
                test_random_operations_give_the_model_of_the_final_rows(Path(directory), seed, machine_class)
    print(f"{sequence_count} sequences of each kind passed")
