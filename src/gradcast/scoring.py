"""Score requests: small lists of dicts, and candidates that share a context."""

from collections.abc import Callable, Mapping, Sequence, Sized
from numbers import Integral
from os import PathLike
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl

from gradcast.config import Settings
from gradcast.engine.objective import compute_probabilities
from gradcast.engine.partial_rows import PartialRows, expand_candidates
from gradcast.errors import InputError
from gradcast.features import FeatureEncoder
from gradcast.features.dict_rows import EncodedColumns, exclude_time_features, find_time_keys, get_dict_encoder
from gradcast.fork import require_polars_threads
from gradcast.logs import read_rows
from gradcast.logs.chunk import format_value
from gradcast.logs.readers.frames import convert_to_polars
from gradcast.logs.sources import Source, Table
from gradcast.native.types import Float32Array, Float64Array, Int64Array
from gradcast.policies import Policy
from gradcast.policies.horizon import Horizons, compute_few_horizons, map_by_horizon

type Candidates = Table | Mapping[str, Any]
type RowFilter = Callable[[list[dict[str, Any]], str], list[dict[str, Any]]]  # (rows, source name) → rows

_NO_COLUMNS = frozenset[str]()
_MAX_CONVERTED_CELLS = 5000  # up to this size, converting a table to lists costs less than reading it
_PLAIN_DTYPES = {pl.String, pl.Boolean, pl.Int32, pl.Int64, pl.Float64}  # whose Python values have the same meaning


class Scorer(Protocol):
    """What scoring reads of a `Learner`."""

    settings: Settings
    encoder: FeatureEncoder
    policy: Policy
    default_horizon: int

    @property
    def journal(self) -> Sized: ...

    @property
    def last_period_number(self) -> int | None: ...

    def compute_horizons(self, table: pl.DataFrame) -> Horizons: ...


class Ranking(NamedTuple):
    """The best candidates, best first."""

    indices: Int64Array
    probabilities: Float64Array

    @classmethod
    def from_probabilities(cls, probabilities: Float64Array, top_k: int | None) -> "Ranking":
        if top_k is None or top_k >= len(probabilities):
            indices = np.argsort(-probabilities, kind="stable")
        else:
            indices = np.flatnonzero(probabilities >= np.partition(probabilities, -top_k)[-top_k])
            indices = indices[np.argsort(-probabilities[indices], kind="stable")[:top_k]]
        return cls(indices, probabilities[indices])

    def to_table(self) -> pl.DataFrame:
        return pl.DataFrame([pl.Series("index", self.indices), pl.Series("p", self.probabilities)])


def predict_dicts(scorer: Scorer, data: Any) -> Float64Array | None:
    """Return the probabilities of a list of dicts or a small table with plain values, and None for any other `data`."""
    if not scorer.journal or scorer.settings.time_feature:
        return None
    if not (type(data) is list and data and type(data[0]) is dict):
        if not _is_small_plain_table(data):
            return None
        data = data.to_dict(as_series=False)
    require_polars_threads()
    dict_encoder = get_dict_encoder(scorer.encoder, scorer.settings)
    encoded = dict_encoder.encode_rows(data, _NO_COLUMNS)
    if encoded is None or not dict_encoder.required_names <= encoded.column_names:
        return None
    horizons = _compute_horizons(scorer, data, encoded.time_keys)
    return compute_probabilities(map_by_horizon(scorer.policy.compute_logits_at, encoded.rows, horizons))


def rank_candidates(scorer: Scorer, context: Mapping[str, Any], candidates: Candidates, top_k: int | None) -> Ranking:
    check_top_k(top_k)
    return Ranking.from_probabilities(predict_candidates(scorer, context, candidates), top_k)


def check_top_k(top_k: Any) -> None:
    if top_k is not None and (isinstance(top_k, bool) or not isinstance(top_k, int | Integral) or top_k < 1):
        value = f"the string {format_value(top_k)}" if isinstance(top_k, str) else format_value(top_k).strip('"')
        raise InputError(f"top_k is {value}; expected a positive integer, or none for all candidates")


def predict_candidates(
    scorer: Scorer, context: Mapping[str, Any], candidates: Candidates, row_filter: RowFilter | None = None
) -> Float64Array:
    """Return the probability of each candidate, in input order. `row_filter` is applied before a table is built."""
    if not scorer.journal:
        raise InputError("the model has learned nothing yet; call `update` first")
    if not isinstance(context, dict | Mapping):
        raise InputError(f"the context: expected a dict of values by column, not {type(context).__name__}")
    require_polars_threads()
    context_rows, candidate_rows = [dict(context)], _normalize_candidates(candidates)
    if not len(candidate_rows):
        return np.zeros(0)
    own, own_horizons = _encode_columns(scorer, candidate_rows, "the candidates", None, row_filter)
    shared, shared_horizon = _encode_columns(scorer, context_rows, "the context", own.column_names, row_filter)
    _check_columns(scorer, shared, own)
    horizons = own_horizons if own.time_keys else shared_horizon
    parts = [PartialRows(part.rows, part.lookup.field_indices, part.lookup.dense_indices) for part in (shared, own)]
    return compute_probabilities(_compute_candidate_logits(scorer.policy, parts[0], parts[1], horizons))


def _is_small_plain_table(data: Any) -> bool:
    is_small = isinstance(data, pl.DataFrame) and 0 < data.height * data.width <= _MAX_CONVERTED_CELLS
    return is_small and _PLAIN_DTYPES.issuperset(map(type, data.dtypes))


def _normalize_candidates(candidates: Any) -> Any:
    """Return a list of dicts, a dict of non-empty lists of one length, or a Polars table."""
    if _is_small_plain_table(candidates):
        return candidates.to_dict(as_series=False)
    if isinstance(candidates, list | tuple):
        if candidates and not isinstance(candidates[0], dict | Mapping):
            raise InputError(f"the candidates: the first is {format_value(candidates[0])}; expected a dict of values")
        return candidates
    if isinstance(candidates, dict | Mapping):
        lengths = {key: _count_values(key, values) for key, values in candidates.items()}
        shortest, longest = (select(lengths, key=lengths.__getitem__, default=None) for select in (min, max))
        if not lengths.get(longest):
            return []
        if lengths[shortest] != lengths[longest]:
            sizes = " and ".join(f"{format_value(key)} has {lengths[key]:,}" for key in (shortest, longest))
            raise InputError(f"the candidates: the columns differ in their number of values: {sizes}")
        if all(isinstance(values, list | tuple) for values in candidates.values()):
            return {key: values if type(values) is list else list(values) for key, values in candidates.items()}
    elif isinstance(candidates, str | PathLike):
        raise InputError("the candidates: expected dicts, a dict of columns or a table, not a path")
    return (
        candidates.collect()
        if isinstance(candidates, pl.LazyFrame)
        else convert_to_polars(candidates, "the candidates")
    )


def _count_values(key: Any, values: Any) -> int:
    if type(values) is not list and (isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Sized)):
        problem = f"column {format_value(key)} is {format_value(values)}"
        raise InputError(f"the candidates: {problem}; expected a list with a value for each candidate")
    return len(values)


def _convert_columns_to_rows(columns: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _encode_columns(
    scorer: Scorer, data: Any, source_name: str, other_columns: frozenset[str] | None, row_filter: RowFilter | None
) -> tuple[EncodedColumns, Horizons]:
    """`data` is a result of `_normalize_candidates`, and `other_columns` is as for `DictEncoder.encode_rows`."""
    is_plain = type(data) is dict or (type(data) is list and type(data[0]) is dict)
    encoded = get_dict_encoder(scorer.encoder, scorer.settings).encode_rows(data, other_columns) if is_plain else None
    if encoded is None:
        data = _convert_columns_to_rows(data) if type(data) is dict else data
        if row_filter:
            return _encode_columns(scorer, row_filter(data, source_name), source_name, other_columns, None)
        data = convert_to_polars(data, source_name)
        encoded = _encode_table(scorer, Source(source_name, data), other_columns)
    return encoded, _compute_horizons(scorer, data, encoded.time_keys)


def _encode_table(scorer: Scorer, source: Source, other_columns: frozenset[str] | None) -> EncodedColumns:
    encoder = scorer.encoder
    assert isinstance(source.table, pl.DataFrame)
    settings, names = scorer.settings.replace(learned_kinds=encoder.reader_kinds), set(encoder.columns)
    time_keys = find_time_keys(tuple(source.table.columns), settings)
    reader_arguments = (settings, names) if time_keys else exclude_time_features(settings, names)
    table, columns = next(read_rows([source], *reader_arguments))
    lookup = encoder.row_lookup.select_given_columns(set(columns.columns), other_columns)
    rows = lookup.encode_rows(columns, len(table), encoder.vocabulary, settings)
    return EncodedColumns(rows, lookup, frozenset(columns.columns), time_keys)


def _check_columns(scorer: Scorer, context: EncodedColumns, candidates: EncodedColumns) -> None:
    settings = scorer.settings
    repeated = context.column_names & candidates.column_names
    if context.time_keys and candidates.time_keys and (settings.time_feature or scorer.policy.can_expire):
        names = ", ".join(settings.time_columns)
        raise InputError(f"the time ({names}) is in both the context and the candidates; give all of it in one")
    if repeated:
        raise InputError(f'column "{min(repeated)}" is in both the context and the candidates; give it in one')
    has_no_time = settings.time_feature and not (context.time_keys or candidates.time_keys)
    absent = get_dict_encoder(scorer.encoder, settings).required_names - context.column_names - candidates.column_names
    if has_no_time or absent:
        name = settings.time if has_no_time else min(absent)
        problem = f'neither the context nor the candidates have the column "{name}", which the model uses'
        raise InputError(f"{problem}; add it{'' if has_no_time else ', even if empty'}")


def _compute_horizons(scorer: Scorer, data: Any, time_keys: tuple[Any, ...]) -> Horizons:
    """`data` is a result of `_normalize_candidates`. One horizon for all rows is returned as an int."""
    if not scorer.policy.can_expire:
        return 0
    if not time_keys:
        return scorer.default_horizon
    if len(time_keys) == len(scorer.settings.time_columns) == 1 and not isinstance(data, pl.DataFrame):
        times = data[time_keys[0]] if isinstance(data, dict) else [row.get(time_keys[0]) for row in data]
        assert scorer.last_period_number is not None
        if (horizons := compute_few_horizons(times, scorer.settings, scorer.last_period_number)) is not None:
            return horizons
    if isinstance(data, dict):
        data = _convert_columns_to_rows({key: data[key] for key in time_keys})
    if not isinstance(data, pl.DataFrame):  # a list is no time, and could make a table of any size
        data = [{key: None if type(cell := row.get(key)) is list else cell for key in time_keys} for row in data]
    horizons = scorer.compute_horizons(convert_to_polars(data, "the table"))
    return horizons if isinstance(horizons, int) or horizons.min() < horizons.max() else int(horizons[0])


def _compute_candidate_logits(
    policy: Policy, context: PartialRows, candidates: PartialRows, horizons: Horizons
) -> Float32Array:
    if isinstance(policy, Policy) and isinstance(horizons, int):  # under torchrun, it is a proxy
        return policy.compute_candidate_logits(context, candidates, horizons)
    return map_by_horizon(policy.compute_logits_at, expand_candidates(context, candidates), horizons)
