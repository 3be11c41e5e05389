"""Refuse to replace a file that a command may not have written, such as the user's log."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradcast.errors import InputError

_ONNX_PREFIX = b"\x08"  # the protobuf tag of a model's first field, `ir_version`


@contextmanager
def protect_log(path: Path, overwrite: bool) -> Iterator[None]:
    """Let the block write a simulated log to `path`, unless that holds anything but an unchanged earlier one.

    A CSV has no metadata, and a real log may have the same columns, so a hidden file beside it identifies the output.
    """
    marker_path = path.parent / f".{path.name}.simulated"
    if _has_content(path) and not overwrite:
        stored_signature = marker_path.read_bytes() if marker_path.is_file() else None
        if stored_signature != _compute_file_signature(path):
            raise _create_overwrite_error(path, "is not the unchanged output of `gradcast simulate`")
    yield
    with suppress(OSError):  # without the marker, the next run only needs --overwrite
        marker_path.write_bytes(_compute_file_signature(path))


def require_absent_or_onnx(path: Path) -> None:
    if _has_content(path):
        with path.open("rb") as file:
            if file.read(len(_ONNX_PREFIX)) != _ONNX_PREFIX:
                raise _create_overwrite_error(path, "is not an ONNX model")


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _compute_file_signature(path: Path) -> bytes:
    status = path.stat()
    return f"size={status.st_size} mtime_ns={status.st_mtime_ns}\n".encode()


def _create_overwrite_error(path: Path, problem: str) -> InputError:
    return InputError(f"{path} exists, and {problem}; give another --out, or --overwrite to replace it")
