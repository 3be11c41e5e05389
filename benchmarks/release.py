"""The previous release, as a peer: `measure_process(..., **get_release_environment())` runs it instead of this tree.

Its kernels are compiled on first use, so run it once on a small input before timing it. To keep them between runs,
set RELEASE_CHECKOUT to a directory that holds that commit.
"""

import atexit
import io
import os
import subprocess
import tarfile
import tempfile
from functools import cache
from pathlib import Path

RELEASE_COMMIT = "fee2d8b"
RELEASE_NAME = f"gradcast at `{RELEASE_COMMIT}`"


@cache
def extract_release() -> Path:
    """Return a directory with the release's `src`. A temporary one is deleted when this process exits."""
    if checkout := os.environ.get("RELEASE_CHECKOUT"):
        return Path(checkout)
    directory = tempfile.TemporaryDirectory(prefix="gradcast-release-")
    atexit.register(directory.cleanup)
    command = ["git", "archive", RELEASE_COMMIT, "src"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory.name, filter="data")
    return Path(directory.name)


def get_release_environment() -> dict[str, str]:
    """Return the variables with which a Python process imports `gradcast` from the release."""
    return {"PYTHONPATH": str(extract_release() / "src")}
