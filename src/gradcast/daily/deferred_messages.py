"""Hold back the schema's log messages until the gate has passed the period that caused them."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gradcast.features import schema


@contextmanager
def defer_schema_messages() -> Iterator[list[logging.LogRecord]]:
    """Yield this thread's records. Those still in the list are logged when the block ends without an exception."""
    records: list[logging.LogRecord] = []
    thread_id = threading.get_ident()

    def filter_record(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread_id:
            return True
        records.append(record)
        return False

    schema.logger.addFilter(filter_record)
    try:
        yield records
    finally:
        schema.logger.removeFilter(filter_record)
    for record in records:
        schema.logger.handle(record)
