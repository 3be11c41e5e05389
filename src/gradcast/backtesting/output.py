"""The output directory of a backtest or a paper experiment.

Its results file records a digest of every other file. A later run replaces or deletes only files that still match.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gradcast.errors import InputError
from gradcast.evaluation.summary import OutputManifest
from gradcast.store.catalog import CATALOG_FILE, Catalog
from gradcast.store.directory import LOCK_FILE, SUBDIRECTORIES, check_writable

RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
PREDICTIONS_FILE = "predictions.parquet"
CONFIG_FILE = "config.toml"
MODEL_DIRECTORY = "model"
CHECKPOINT_DIRECTORY = ".gradcast-unfinished"


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_previous_results(path: Path, required_keys: Collection[str]) -> dict[str, Any] | None:
    """Return the JSON object in `path` if it has all `required_keys`, which identify it as an earlier run's."""
    try:
        results = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    return results if isinstance(results, dict) and all(key in results for key in required_keys) else None


def find_unmodified_files(directory: Path, names: Collection[str], digests: Mapping[str, str] | None) -> set[str]:
    """Return those of an earlier run's files that are as it wrote them. `digests` is None if it recorded none."""
    existing_names = {name for name in names if (directory / name).is_file()}
    if digests is None:
        return existing_names
    return {name for name in existing_names if compute_file_digest(directory / name) == digests.get(name)}


def check_replaceable(directory: Path, names: Collection[str], own_names: Collection[str]) -> None:
    """Create `directory`. Raise `InputError` if it is read-only, or if one of `names` exists outside `own_names`."""
    for name in names:
        if name not in own_names and os.path.lexists(directory / name):
            raise InputError(
                f"{directory / name} would be replaced, but gradcast did not write it or it has been modified since; "
                "choose another --out, or move that file"
            )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        TemporaryDirectory(prefix=".gradcast-", dir=directory).cleanup()
    except OSError as error:
        raise InputError(f"{directory}: cannot write results there: {error.strerror}") from None


@contextmanager
def stage_files(directory: Path, results_name: str) -> Iterator[Path]:
    """Yield an empty directory. If the block succeeds, move its files to `directory`, `results_name` last."""
    with TemporaryDirectory(prefix=".gradcast-", dir=directory) as staging_directory:
        try:
            yield Path(staging_directory)
        except OSError as error:
            reason = f"{directory}: cannot write the results, so earlier ones are unchanged: {error.strerror or error}"
            raise OSError(reason) from error
        for path in sorted(Path(staging_directory).iterdir(), key=lambda path: path.name == results_name):
            path.replace(directory / path.name)


def list_output_files(has_predictions: bool, has_model: bool) -> list[str]:
    """Return the files that a backtest writes in addition to RESULTS_FILE and MODEL_DIRECTORY."""
    return [REPORT_FILE, *[PREDICTIONS_FILE] * has_predictions, *[CONFIG_FILE] * has_model]


def prepare_output_directory(directory: Path, has_predictions: bool, has_model: bool) -> set[str]:
    """Raise `InputError` if a backtest must not write to `directory`. Return the names that an earlier one owns."""
    manifest, own_names = OutputManifest(), set[str]()
    if results := read_previous_results(directory / RESULTS_FILE, ("written", "policies", "verdict")):
        with suppress(ValueError):
            manifest = OutputManifest.model_validate(results["written"])
            names = list_output_files(manifest.predictions, bool(manifest.model_version))
            own_names = {RESULTS_FILE, *find_unmodified_files(directory, names, manifest.digests)}
    model_directory = directory / MODEL_DIRECTORY
    check_writable(model_directory)
    if (model_directory / CATALOG_FILE).exists():
        catalog = Catalog.read(model_directory)
        is_updated = catalog.versions and {catalog.served_number, max(catalog.versions)} != {manifest.model_version}
        if is_updated or catalog.pending:
            raise InputError(
                f"{model_directory} is not the unchanged output of a backtest, so a daily job may depend on it; "
                "choose another --out, or move that model directory"
            )
        if manifest.model_version:
            own_names.add(MODEL_DIRECTORY)
    check_replaceable(directory, [RESULTS_FILE, *list_output_files(has_predictions, has_model)], own_names)
    return own_names


def delete_stale_files(directory: Path, own_names: set[str], manifest: OutputManifest) -> None:
    """Delete what an earlier backtest wrote, `own_names`, and the backtest of `manifest` did not replace."""
    current_names = {RESULTS_FILE, *list_output_files(manifest.predictions, bool(manifest.model_version))}
    for name in own_names - current_names - {MODEL_DIRECTORY}:
        (directory / name).unlink(missing_ok=True)
    if MODEL_DIRECTORY in own_names and not manifest.model_version:
        _delete_model(directory / MODEL_DIRECTORY)


def _delete_model(model_directory: Path) -> None:
    """Delete the model's own files. Any other, such as an ONNX export, keeps its directory in place."""
    subdirectories = [model_directory / name for name in SUBDIRECTORIES]
    state_paths = [path for subdirectory in subdirectories for path in subdirectory.glob("*.safetensors")]
    for path in (model_directory / CATALOG_FILE, model_directory / LOCK_FILE, *state_paths):
        path.unlink(missing_ok=True)
    for path in (*subdirectories, model_directory):
        with suppress(OSError):
            path.rmdir()
