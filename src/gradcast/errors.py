"""Exception types for errors that the user can fix, safe message text, and the check for optional dependencies."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates of an undecodable file name.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Write control characters as Python escapes, so that a name or a value in `text` cannot control a terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def _escape_log_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (escaped_message := escape_control_characters(message)) != message:
        record.msg = escaped_message
        record.args = ()
    return True


logging.getLogger("gradcast").addFilter(_escape_log_record)


class InputError(ValueError):
    """Invalid input data or settings. The command line prints the message, with no traceback, and exits with 2."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class Stopped(InputError):
    """An update that is blocked until the user accepts or drops a period. The command line exits with 3.

    Attributes:
        check: Name of the check that failed, such as "label_rate".
        period: Start of the blocked period, if the check concerns one.
    """

    def __init__(self, message: str, check: str = "", period: str | None = None) -> None:
        super().__init__(message)
        self.check = check
        self.period = period


@contextmanager
def require_extra(extra_name: str, purpose: str) -> Iterator[None]:
    """Turn a failed import of an optional dependency into an InputError that says how to install it.

    Args:
        extra_name: The extra that provides the dependency, such as "torch".
        purpose: What needs it, as the subject of the message, such as "--device cuda".
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package {error.name}; install gradcast's extra: pip install '.[{extra_name}]' "
            f"in a checkout, or add [{extra_name}] to the wheel or URL that you installed from"
        ) from None
