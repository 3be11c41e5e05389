"""Upgrades of earlier storage formats, applied in memory whenever the catalog or a version file is read.

To change what is stored, add an entry to MIGRATIONS, which increments the current format. Never edit or remove an
entry: every released format must open in every later release.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from gradcast.errors import InputError
from gradcast.persistence.state_file import StateDict

type StateKind = Literal["catalog", "version"]

FIRST_FORMAT = 1
_FORMAT_1_SETTINGS = {"canonical_values": False}


def _upgrade_format_1(kind: StateKind, state: StateDict) -> StateDict:
    """Give each key that format 2 added the value under which a model behaves as it did in format 1."""
    return _upgrade_format_1_catalog(state) if kind == "catalog" else _upgrade_format_1_version(state)


def _upgrade_format_1_catalog(catalog: StateDict) -> StateDict:
    for version in catalog["versions"].values():
        version["settings"] |= _FORMAT_1_SETTINGS
    catalog["source_digests"] = {}
    for version in catalog["versions"].values():
        version["period_digests"] = {}
    # Format 1 stored the rows of the served version and of the pending periods, and no others.
    waiting = {(period["record"]["number"], period["record"]["digest"]) for period in catalog["waiting"].values()}
    for name in catalog["files"]:
        if name.startswith("rows/"):
            number, digest = Path(name).stem.split("_")
            if (int(number), int(digest, 16)) not in waiting:
                catalog["versions"][str(catalog["serving"])]["period_digests"][int(number)] = int(digest, 16)
    return catalog


def _upgrade_format_1_policy(policy: StateDict) -> StateDict:
    policy = policy | {"label_prior": None, "field_screening": [False, np.zeros((0, 2))]}
    if "ledger" in policy:  # look-ahead: no field shares its coefficients
        policy["alpha_indices"] = np.arange(len(policy["forecast"][1]), dtype=np.int32)
        policy["expiry"] = None
        policy["ignores_recovery"] = False
    return policy


def _upgrade_format_1_schema(features: StateDict) -> StateDict:
    """Each field becomes a column that has this one field, and keeps its log-scale buckets."""
    old_fields, unique_sketches = features.pop("fields"), features.pop("unique")
    column = {"uses_log_buckets": True, "period_count": 1, "is_rounded": False, "dense_offset": 0.0}
    column_nulls = dict.fromkeys(("suggested_kind", "dense_index", "sample", "sketch", "scaler"))
    field = {"bin_count": 0, "is_retired": False, "imputer": None}
    columns = [
        {"name": old["name"], "kind": old["kind"], "is_required": old["present"], "is_weighted": old["valued"]}
        for old in old_fields
    ]
    return {
        "columns": [old | column | column_nulls for old in columns],
        "fields": [
            {"name": old["name"], "column": old["name"], "oov_index": old["shared"]} | field for old in old_fields
        ],
        "unique": unique_sketches,
        "has_rows": bool(old_fields or unique_sketches),
    }


def _upgrade_format_1_version(state: StateDict) -> StateDict:
    if "features" in state:
        state["features"]["schema"] = _upgrade_format_1_schema(state["features"])
        state["features"]["leakage"] = {"columns": [], "classes": [], "suspects": []}
        state["features"]["background"] = None
    if "journal" in state:  # `hstack` runs no Polars query, which would start threads before a fork
        nulls = [pl.Series(name, [None] * len(state["journal"]), pl.Binary) for name in ("sketch", "profile")]
        state = state | {"journal": state["journal"].hstack(nulls)}
    if "policy" in state:
        state = state | {"policy": _upgrade_format_1_policy(state["policy"])}
    state["settings"] |= _FORMAT_1_SETTINGS
    return state


# Format N → the function that converts a state of format N to format N + 1. It is called with the catalog's content
# and with the learner state of each version file, and must leave the kinds that did not change as they are.
MIGRATIONS: dict[int, Callable[[StateKind, StateDict], StateDict]] = {1: _upgrade_format_1}


def get_current_format() -> int:
    """Return the format that this release writes."""
    return FIRST_FORMAT + len(MIGRATIONS)


def check_format(path: Path, stored_format: int) -> None:
    """Raise an InputError if this release cannot read the file at `path`, which is in `stored_format`."""
    if stored_format not in range(FIRST_FORMAT, get_current_format() + 1):
        raise InputError(
            f"{path} is in format {stored_format}, but this release of gradcast reads formats up to "
            f"{get_current_format()}; upgrade gradcast to the release that wrote it, or a later one"
        )


def upgrade_state(kind: StateKind, state: StateDict, stored_format: int) -> StateDict:
    """Convert `state` from `stored_format` to the current format, one migration at a time."""
    for format_number in range(stored_format, get_current_format()):
        state = MIGRATIONS[format_number](kind, state)
    return state
