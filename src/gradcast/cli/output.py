"""Print messages. Control characters are escaped, because a message may quote a user's names and values."""

import sys

from gradcast.errors import escape_control_characters


def print_message(*lines: str) -> None:
    """Print each of `lines` to `sys.stderr`, which is resolved at each call, because a progress bar redirects it."""
    print("\n".join(map(escape_control_characters, lines)), file=sys.stderr)
