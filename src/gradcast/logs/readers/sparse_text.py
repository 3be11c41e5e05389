"""Reads Vowpal Wabbit, libffm and libsvm files into tables with one column of (id, value) lists per field."""

from collections.abc import Collection, Iterator

import numpy as np
import polars as pl

from gradcast.config import LogSettings, normalize_column_name
from gradcast.errors import InputError
from gradcast.logs.chunk import WEIGHTED_IDS, check_column_count, create_row_error, format_value
from gradcast.logs.readers.blocks import decode_block
from gradcast.logs.readers.frames import split_into_lists

VW_IMPORTANCE = "vw importance"  # column name; used as the sample weight without --weight
VW_TAG = "vw tag"  # column name; never a feature
_DEFAULT_FIELD = "features"  # libsvm's only field, and Vowpal Wabbit's unnamed namespace
_TOKEN_BY_SYNTAX = {"vw": "id, id:number, id:text or :number", "libffm": "field:id:value", "libsvm": "id:value"}
_ADVICE = "fix the row, or set --format"
_LINE, _TOKEN = pl.col("line"), pl.col("token")


def read_sparse_text(
    path: str, blocks: Iterator[bytes], syntax: str, settings: LogSettings, optional_columns: Collection[str] = ()
) -> Iterator[pl.DataFrame]:
    """Yield one table for each block. `metadata` has one row per line, and `tokens` has one row per token.

    Args:
        syntax: vw, libffm or libsvm.
        optional_columns: Fields that are added as nulls if no line has them, since these formats omit empty fields.
    """
    row_offset = 0
    for block in blocks:
        lines = pl.DataFrame({"line": [decode_block(block, path)]}).select(_LINE.str.extract_all(r"[^\r\n]+").explode())
        if syntax != "vw":  # strip comments
            lines = lines.select(_LINE.str.replace(r"(^|\s)#.*", ""))
        lines = lines.filter(_LINE.str.contains(r"\S")).with_row_index("row")
        if syntax == "vw":
            metadata, tokens = _parse_vw_lines(lines, path, row_offset)
        else:
            metadata, tokens = _parse_libsvm_lines(lines, has_fields=syntax == "libffm")
        invalid = tokens.filter(pl.any_horizontal(pl.col("field", "id", "value").is_null()))
        if len(invalid):
            message = f"{format_value(invalid['token'][0])} is not {_TOKEN_BY_SYNTAX[syntax]}; {_ADVICE}"
            raise create_row_error(path, row_offset + invalid["row"][0], message)
        metadata = metadata.rename({"label": settings.label or "label"})
        columns = _group_tokens_by_field(tokens, metadata, path)
        yield metadata.hstack(columns + _create_absent_fields(columns, optional_columns, len(metadata)))
        row_offset += len(metadata)


def _parse_vw_lines(lines: pl.DataFrame, path: str, row_offset: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Parse `label [importance [base]] ['tag]|namespace[:scale] feature … |namespace …`."""
    number = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
    prefix = (
        rf"^\s*(?:(?<label>[^\s'|]+)(?:\s+(?<importance>{number})(?:\s+{number})?\s)?)?"
        r"\s*(?:'(?<quoted>[^\s|]*)\s*|(?<tag>[^\s|]*))\|"
    )
    text = lines.get_column("line")
    if (is_invalid := ~text.str.contains(prefix)).any():
        index = is_invalid.arg_true()[0]
        message = f"{format_value(text[index])} does not start with `label [weight] ['tag]|`; {_ADVICE}"
        raise create_row_error(path, row_offset + index, message)
    groups = text.str.extract_groups(prefix).struct.unnest()
    tag = pl.coalesce("quoted", "tag").replace("", None).alias(VW_TAG)
    metadata = groups.select("label", pl.col("importance").fill_null("1").alias(VW_IMPORTANCE), tag)
    value_counts = {VW_IMPORTANCE: groups["importance"].count(), VW_TAG: metadata[VW_TAG].count()}
    metadata = metadata.drop([name for name, count in value_counts.items() if not count])

    sections = lines.select("row", _LINE.str.split("|").list.slice(1)).explode("line")
    sections = sections.select("row", namespace=_LINE.str.extract(r"^(\S*)"), token=_LINE.str.replace(r"^\S+", ""))
    field, scale = _split_name_and_value(pl.col("namespace"))
    field = field.replace("", _DEFAULT_FIELD)
    tokens = sections.select("row", _TOKEN.str.extract_all(r"\S+"), field=field, scale=scale)
    tokens = _parse_vw_features(tokens.with_row_index("section").explode("token"))
    return metadata, tokens.with_columns(pl.col("value") * pl.col("scale"))


def _parse_vw_features(tokens: pl.DataFrame) -> pl.DataFrame:
    """Add `id` and `value` for `id`, `id:number`, `id:text` and the anonymous `:number`."""
    token_id, value = _split_name_and_value(_TOKEN)
    tokens = tokens.with_columns(id=token_id, value=value)
    token_id, value = pl.col("id"), pl.col("value")
    if tokens.get_column("value").has_nulls():
        # Text that starts like a number stays invalid: Vowpal Wabbit would discard the rest of the line.
        is_text = value.is_null() & _TOKEN.str.contains(r"^[^:]*:[^-+.\d]")
        tokens = tokens.with_columns(
            id=pl.when(is_text).then(_TOKEN.str.strip_prefix(":")).otherwise(token_id),
            value=pl.when(is_text).then(1.0).otherwise(value),
        )
    if (tokens.get_column("id") == "").any():  # anonymous features are numbered from 0 after each "|"
        is_anonymous = token_id == ""
        position = (is_anonymous.cum_sum().over("section") - is_anonymous).cast(pl.String)
        tokens = tokens.with_columns(id=pl.when(is_anonymous).then(position).otherwise(token_id))
    return tokens


def _split_name_and_value(text: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
    """Parse `name[:value]`. The value defaults to 1, and is null if it is not a number."""
    parts = text.str.splitn(":", 2).struct
    return parts.field("field_0"), parts.field("field_1").fill_null("1").cast(pl.Float64, strict=False)


def _parse_libsvm_lines(lines: pl.DataFrame, has_fields: bool) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Parse `[label] field:id:value …` (libffm) if `has_fields`, otherwise `[label] [qid:id] id:value …`."""
    label = r"^\s*([^\s:]+)(?:\s|$)"
    metadata = lines.select(label=_LINE.str.extract(label))
    tokens = lines.select("row", token=_LINE.str.replace(label, "").str.extract_all(r"\S+")).explode("token")
    parts = _TOKEN.str.splitn(":", 3 if has_fields else 2).struct
    first, second = parts.field("field_0").replace("", None), parts.field("field_1").replace("", None)
    if has_fields:
        field, token_id, value = "field_" + first, second, parts.field("field_2")
    else:
        is_query_id = first == "qid"
        field = pl.when(is_query_id).then(first).otherwise(pl.lit(_DEFAULT_FIELD))
        token_id = pl.when(is_query_id).then(second).otherwise(first)
        value = pl.when(is_query_id).then(pl.lit("1")).otherwise(second)
    return metadata, tokens.with_columns(field=field, id=token_id, value=value.cast(pl.Float64, strict=False))


def _group_tokens_by_field(tokens: pl.DataFrame, metadata: pl.DataFrame, path: str) -> list[pl.Series]:
    check_column_count(path, tokens.get_column("field").n_unique())
    columns = []
    for group in tokens.select("row", "field", "id", "value").partition_by("field"):
        if (field := group.item(0, "field")) in metadata.columns:
            raise InputError(f"{path}: field {format_value(field)} has the same name as the label; set another --label")
        lengths = pl.Series(np.bincount(group.get_column("row").to_numpy(), minlength=len(metadata))).replace(0, None)
        columns.append(split_into_lists(group.select("id", "value").to_struct(), lengths).alias(field))
    return columns


def _create_absent_fields(columns: list[pl.Series], expected_names: Collection[str], row_count: int) -> list[pl.Series]:
    """Return no columns if the lines have only unexpected fields, so that the wrong file is still refused."""
    names = {normalize_column_name(column.name) for column in columns}
    if names and names.isdisjoint(expected_names):
        return []
    return [pl.Series(name, dtype=WEIGHTED_IDS).clear(row_count) for name in sorted(set(expected_names) - names)]
