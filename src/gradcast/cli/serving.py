"""The commands that use a model: `predict`, `explain`, `serve`, `export` and `compile`."""

import logging
from pathlib import Path
from typing import Annotated, Any

import gradcast
from gradcast.cli.options import (
    RUNTIME_SETTINGS,
    DataPaths,
    ModelPath,
    ModelVersion,
    OutputTable,
    Overwrite,
    add_settings,
    create_flag,
    create_option,
    drop_unset,
)
from gradcast.cli.output import print_message
from gradcast.cli.overwrite import require_absent_or_onnx

_FORMAT_SETTINGS = ("format", "separator", "decimal", "encoding", "header", "time_format")
Verbatim = Annotated[bool, create_flag("--verbatim", "Do not escape spreadsheet formulas in a CSV.")]


@add_settings(_FORMAT_SETTINGS + RUNTIME_SETTINGS)
def predict(
    model_directory: ModelPath,
    data: DataPaths,
    out: OutputTable,
    columns: Annotated[str | None, create_option("A,B,...", "Input columns to write; `p` for none.", "all")] = None,
    verbatim: Verbatim = False,
    model_version: ModelVersion = None,
    **settings: Any,
) -> None:
    """Write the rows in order, each with its probability in a column `p`."""
    from gradcast.engine.cpu.background_compilation import compile_scoring_in_background
    from gradcast.store.directory import read_with_retry

    stored_settings = read_with_retry(
        model_directory, lambda directory: directory.catalog.get_version(model_version)
    ).settings
    thread_limit = gradcast.Settings.resolve(threads=settings.get("threads")).threads
    with compile_scoring_in_background(stored_settings["dim"], thread_limit):
        from gradcast.evaluation.formatting import format_count
        from gradcast.learner import open_model

        learner, version = open_model(model_directory, model_version, **drop_unset(settings))
        column_names = None if columns is None else columns.split(",")
        row_count = gradcast.write_predictions(learner, data, out, column_names, verbatim)
    print_message(f"Scored {format_count(row_count, 'row')} with version {version}: {out}")


@add_settings(_FORMAT_SETTINGS + RUNTIME_SETTINGS)
def explain(
    model_directory: ModelPath,
    data: DataPaths,
    out: OutputTable,
    columns: Annotated[str | None, create_option("A,B,...", "Input columns to copy, such as a row id.", "none")] = None,
    permutations: Annotated[int, create_option("N", "Column orders to sample for a tower or trees.", min=1)] = 64,
    verbatim: Verbatim = False,
    model_version: ModelVersion = None,
    **settings: Any,
) -> None:
    """Write each column's contribution to each row's logit."""
    from gradcast.batch_explanation import write_explanations
    from gradcast.evaluation.formatting import format_count
    from gradcast.learner import open_model

    learner, version = open_model(model_directory, model_version, **drop_unset(settings))
    row_count = write_explanations(learner, data, out, columns.split(",") if columns else (), permutations, verbatim)
    print_message(f"Explained {format_count(row_count, 'row')} with version {version}: {out}")


@add_settings(RUNTIME_SETTINGS)
def serve(
    model_directory: ModelPath,
    host: Annotated[str, create_option("ADDRESS", "The address to bind. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, create_option("N", "The port to bind; 0 selects a free one.", min=0, max=65535)] = 8000,
    workers: Annotated[int, create_option("N", "Processes, which share the port and the tables.", min=1, max=256)] = 1,
    poll: Annotated[float, create_option("SECONDS", "How often to check for a new version.")] = 0.5,
    max_rows: Annotated[int, create_option("N", "Maximum rows per request.", min=1)] = 10_000,
    max_bytes: Annotated[int, create_option("N", "Maximum size of a request body.", min=1)] = 10_000_000,
    model_version: ModelVersion = None,
    **settings: Any,
) -> None:
    """Serve POST /predict and /rank over HTTP, with the directory's current version."""
    from gradcast.serve import create_app, run_server
    from gradcast.serve.workers import run_workers

    limits = {"poll": poll, "max_rows": max_rows, "max_bytes": max_bytes}
    arguments = {"model_directory": model_directory, "model_version": model_version, **limits, **drop_unset(settings)}
    if workers == 1:
        run_server(create_app(**arguments), host, port)
    else:
        run_workers(workers, host, port, arguments)


@add_settings(["trust"])
def export(
    model_directory: ModelPath,
    out: Annotated[Path, create_option("FILE.onnx", "The file to write.")],
    integer: Annotated[list[str] | None, create_option("COL", "A categorical input of type int64. Repeatable.")] = None,
    overwrite: Overwrite = False,
    model_version: ModelVersion = None,
    **settings: Any,
) -> None:
    """Write the current version as an ONNX model that takes raw column values."""
    from gradcast.export import write_onnx
    from gradcast.learner import open_model

    if not overwrite:
        require_absent_or_onnx(out)
    learner, version = open_model(model_directory, model_version, **drop_unset(settings))
    inputs = write_onnx(learner, out, integer or ()).graph.input
    input_lines = [f"  {value.name}: {value.doc_string}" for value in inputs]
    print_message(f"Exported version {version} to {out}. Its output is `p`, and its inputs are:", *input_lines)


def compile(
    policy: Annotated[str, create_option("NAME", "The policy. `boosted` includes `lookahead` and `iu`.")] = "boosted",
    dim: Annotated[int, create_option("N", "The model's embedding size.", min=1)] = 8,
) -> None:
    """Compile the kernels ahead of time, as when a container image is built."""
    from gradcast.precompile import compile_kernels

    logging.getLogger("gradcast").setLevel(logging.ERROR)  # the simulated log is of no interest
    compile_kernels(policy, dim)
    print_message(f"Compiled the kernels for --policy {policy} and --dim {dim}.")
