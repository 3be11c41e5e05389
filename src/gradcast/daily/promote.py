"""`gradcast.promote`: serve the candidate, or another retained version, and exempt it from pruning."""

import logging
from pathlib import Path
from typing import Any

from gradcast.daily.status import build_status
from gradcast.errors import InputError
from gradcast.store.catalog import Catalog
from gradcast.store.directory import DEFAULT_LOCK_TIMEOUT, open_transaction
from gradcast.store.model_io import get_served_version
from gradcast.store.retention import prune_catalog

logger = logging.getLogger("gradcast")
_PROMOTED_WARNING_COUNT = 30


def promote(
    model_directory: str | Path,
    version: int | None = None,
    *,
    retain_promoted: int | None = None,
    wait: float = DEFAULT_LOCK_TIMEOUT,
) -> dict[str, Any]:
    """Serve the candidate that `update(..., promote=False)` left. A promoted version is never pruned.

    Unlike `rollback`, this undoes no learning: `update` still continues from the latest version.

    Args:
        model_directory: An existing model directory.
        version: Any retained version; by default the candidate, or the served version if there is no candidate.
        retain_promoted: Exempt only this many of the latest promotions from pruning. It is stored; initially all.
        wait: Timeout, in seconds, for the directory's write lock.

    Returns:
        The directory's status, as from `gradcast.status` but without "damaged".

    Example:
        >>> import gradcast
        >>> log = gradcast.simulate(periods=4, rows=200)
        >>> _ = gradcast.update("model", log.head(600), time="time", label="label", policy="iu", model="fm", lr=0.1)
        >>> status = gradcast.update("model", log, promote=False)
        >>> status["version"], status["candidate"]["version"], gradcast.promote("model")["version"]
        (1, 2, 2)
    """
    if retain_promoted is not None and retain_promoted < 1:
        raise InputError(f"--retain-promoted is {retain_promoted}; expected 1 or more")
    get_served_version(model_directory)  # raises if there is no model; a transaction would create the directory
    with open_transaction(model_directory, wait) as transaction:
        catalog = transaction.catalog
        target = catalog.get_version(catalog.candidate_number if version is None else version)
        if not transaction.has_valid_checksum(target.file_name):
            raise InputError(f"{transaction.path / target.file_name} is damaged or missing; promote another version")
        journal = transaction.read_journal(catalog.head_version)
        is_served = target.number == catalog.served_number
        if not is_served or target.number not in catalog.promoted_numbers:
            catalog.serve_version(target, "promote")
        catalog.retain_promoted = retain_promoted or catalog.retain_promoted
        _record_promotion(catalog, target.number)
        prune_catalog(transaction, journal)
        transaction.commit()
        logger.info("Version %d %s served.", target.number, "was already" if is_served else "is")
        if catalog.candidate_number is not None:
            logger.info("Version %d is the candidate, from which `update` continues.", catalog.candidate_number)
        return build_status(catalog, journal).to_dict()


def _record_promotion(catalog: Catalog, number: int) -> None:
    numbers = [*(other for other in catalog.promoted_numbers if other != number), number]
    catalog.promoted_numbers = numbers[-(catalog.retain_promoted or len(numbers)) :]
    if catalog.retain_promoted is None and len(numbers) > _PROMOTED_WARNING_COUNT:
        logger.warning("%d promoted versions are stored; --retain-promoted N keeps only the last N.", len(numbers))
