"""Results by input column. A numeric column is encoded as several fields, which users never named."""

import numpy as np

from gradcast.backtesting.analysis.drift import DriftEstimator
from gradcast.evaluation.summary import FeatureAttribution, FieldDrift
from gradcast.features import FeatureEncoder


def summarize_column_drift(drift: DriftEstimator, encoder: FeatureEncoder) -> list[FieldDrift]:
    """Measure each column on its first field that is still in use: its values, or else its coarsest bins."""
    fields = sorted(enumerate(encoder.fields), key=lambda pair: (pair[1].is_retired, pair[1].view != "value"))
    field_indices: dict[str, int] = {}
    for index, field in fields:
        field_indices.setdefault(field.column, index)
    kinds = {field.column: field.source.usage for field in encoder.fields}
    return [drift.summarize_field(field_indices[name], name, kind) for name, kind in kinds.items()]


def sum_attribution_by_column(attribution: FeatureAttribution, encoder: FeatureEncoder) -> FeatureAttribution:
    """Add up the effects of each column's fields, which are correlated."""
    column_names = {field.name: field.column for field in encoder.fields}
    effects: dict[str, np.ndarray] = {}
    for field_name, field_effects in zip(attribution.fields, attribution.effects, strict=True):
        name = column_names.get(field_name, field_name)
        effects[name] = effects.get(name, 0) + np.array(field_effects)
    return attribution.model_copy(update={"fields": list(effects), "effects": [x.tolist() for x in effects.values()]})
