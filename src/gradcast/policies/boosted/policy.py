"""The boosted policy."""

from typing import Any, ClassVar

import numpy as np

from gradcast.config import LearningRates, Settings
from gradcast.engine.objective import MAX_LOGIT
from gradcast.engine.partial_rows import PartialRows
from gradcast.features import Period
from gradcast.native.hashing import derive_seed
from gradcast.native.threads import get_core_count, parallel_map
from gradcast.native.types import Float32Array, Int64Array
from gradcast.persistence.state_file import StateDict
from gradcast.policies.boosted import tree_inputs
from gradcast.policies.boosted.blend import OnlineBlend
from gradcast.policies.boosted.training_set import TreeTrainingSet
from gradcast.policies.boosted.trees import TreeEnsemble
from gradcast.policies.lookahead.forecast import Forecast, ForecastDerivatives
from gradcast.policies.lookahead.policy import LookAhead
from gradcast.sparse import SparseRows, TableShard

PARTS = SECOND_TRUNK, RESIDUAL_TREES, DIRECT_TREES = 0, 1, 2
_SECOND_TRUNK_SETTINGS = {"optimizer": "adagrad", "rates": LearningRates(factors=0.1, weights=0.1, tower=0.004)}
_TREE_PARAMETERS: dict[int, dict[str, Any]] = {
    RESIDUAL_TREES: {"num_iterations": 50, "learning_rate": 0.15, "num_leaves": 20},
    DIRECT_TREES: {"num_iterations": 135, "learning_rate": 0.11, "num_leaves": 14},
}
_TREE_COLUMN_COUNT = 50  # a tree sees this many columns, or half of them if that is more
_SCORING_CHUNK_ROWS = 2064  # the inputs stay in cache, and a column is an odd number of cache lines
_IDLE_REFIT_INTERVAL = 3  # an ensemble with no weight is refitted this many times less often


class _SecondTrunk(LookAhead):
    """Look-ahead that keeps the logits which it served for the period that it learned last."""

    served_logits: Float32Array | None = None

    def on_forecast_scored(
        self, forecast: Forecast, period: Period, sample: SparseRows, result: ForecastDerivatives
    ) -> None:
        self.served_logits = _to_logits(result.served_probabilities)


class Boosted(LookAhead):
    """Serve look-ahead's logit z, corrected by three other forecasts whose weights are learned online.

    - Residual trees start from z. They are fitted to the gradients that past periods had at the logits served for
      them, so they forecast a row's future gradient from its features.
    - Direct trees start from a constant, and find interactions of numeric columns that the trunk is slow to learn.
    - A second trunk has fixed, high learning rates, in case those that were tuned on warm-up are too low later.
    """

    parts: ClassVar[tuple[int, ...]] = PARTS  # a subclass selects fewer for an ablation

    def __init__(self, settings: Settings, season: int) -> None:
        super().__init__(settings, season)
        self.second_trunk = _SecondTrunk(settings.replace(**_SECOND_TRUNK_SETTINGS), season)
        self.training_set = TreeTrainingSet()
        self.ensembles: dict[int, TreeEnsemble] = {}  # by part
        self.tree_fields: list[int] = []  # this and `fill_values` describe the matrix that `ensembles` read
        self.fill_values = np.zeros(0, np.float32)
        self.refit_count = 0
        self.blend = OnlineBlend(len(PARTS))
        self._id_table: Float32Array | None = None

    def process_period(self, period: Period) -> None:
        if SECOND_TRUNK in self.parts:
            self.second_trunk.process_period(period)
        super().process_period(period)
        if period.index < self.last_anomalous_period:  # an anomaly moves a trunk with high rates much further
            self.blend.suspend_part(SECOND_TRUNK)
        self.second_trunk.served_logits = self._id_table = None

    def on_forecast_scored(
        self, forecast: Forecast, period: Period, sample: SparseRows, result: ForecastDerivatives
    ) -> None:
        """Fit the blend on a period that no part has learned yet, then add the period to the trees' training set."""
        rows, logits = period.mask_new_ids(sample), _to_logits(result.served_probabilities)
        id_table = tree_inputs.build_id_table(forecast.statistics.values)
        differences = self._compute_tree_differences(rows, logits, id_table, list(self.ensembles))
        if self.second_trunk.served_logits is not None:
            differences[SECOND_TRUNK] = self.second_trunk.served_logits - logits
        self.blend.add_period(rows, logits, differences)

        fields = tree_inputs.select_fields(period.fields)
        layout = tree_inputs.InputLayout(len(fields), rows.dense_features.shape[1])
        fill_values = np.full(layout.dense_count, tree_inputs.MISSING_VALUE)
        matrix = tree_inputs.build_columns(rows, logits, id_table, self.model.shard, fields, fill_values).T
        matrix[:, tree_inputs.PERIOD_COLUMN] = period.index
        rng = np.random.default_rng(derive_seed(self.settings.seed, "tree rows", period.index))
        self.training_set.add_period(rows, matrix, layout, rng)
        # A retired field's statistics become those of one id, unlike any that the trees were fitted on.
        retired_columns = tree_inputs.list_statistic_columns(fields, period.retired_fields)
        is_obsolete = any(np.isin(trees.features, retired_columns).any() for trees in self.ensembles.values())
        is_refit_due = is_obsolete or self.training_set.is_refit_due
        if period.remaining_count == 0:  # a temporary copy is about to be served, and never needs its idle ensembles
            self.ensembles = {part: self.ensembles[part] for part in self.list_served_ensembles()}
            if self.ensembles and is_refit_due:
                self.fill_values = self.training_set.compute_fill_values()
                self.ensembles, self.tree_fields = self._fit_ensembles(list(self.ensembles), retired_columns), fields
        elif period.remaining_count is None and is_refit_due:
            self.refit_count += 1
            fill_values = self.training_set.compute_fill_values()
            has_same_inputs = layout == (len(self.tree_fields), len(self.fill_values)) and not is_obsolete
            is_partial = self.ensembles and has_same_inputs and self.refit_count % _IDLE_REFIT_INTERVAL
            parts = self.list_served_ensembles() if is_partial else [p for p in _TREE_PARAMETERS if p in self.parts]
            self.ensembles = self.ensembles | self._fit_ensembles(parts, retired_columns)
            self.tree_fields, self.fill_values = fields, fill_values

    def _fit_ensembles(self, parts: list[int], excluded_columns: Int64Array) -> dict[int, TreeEnsemble]:
        matrix, labels, weights, intercepts = self.training_set.take_arrays()
        matrix[:, excluded_columns] = 0
        feature_fraction = min(max(_TREE_COLUMN_COUNT / matrix.shape[1], 0.5), 1)
        shared_parameters = {"seed": self.settings.seed, "feature_fraction": feature_fraction}

        def fit_ensemble(part: int) -> TreeEnsemble:
            inputs, parameters = matrix.copy(), _TREE_PARAMETERS[part] | shared_parameters
            if part == RESIDUAL_TREES:  # the intercepts keep these trees from fitting the shocks of single periods
                inputs[:, tree_inputs.PERIOD_COLUMN] = 0
                logits = inputs[:, tree_inputs.LOGIT_COLUMN] + intercepts
                return TreeEnsemble.fit(inputs, labels, weights, logits, **parameters)
            inputs[:, tree_inputs.LOGIT_COLUMN] = 0
            return TreeEnsemble.fit(inputs, labels, weights, None, **parameters)

        thread_count = min(len(_TREE_PARAMETERS), get_core_count(self.settings.threads))
        return dict(zip(parts, parallel_map(fit_ensemble, parts, thread_count), strict=True))

    def get_id_table(self) -> Float32Array:
        """Return the statistics that the trees read, for each id of the local shard."""
        if self._id_table is None:
            self._id_table = tree_inputs.build_id_table(self.statistics.values)
        return self._id_table

    def list_served_ensembles(self) -> list[int]:
        return [part for part in self.ensembles if self.blend.weights[part]]

    def refine_logits(self, rows: SparseRows, logits: Float32Array, horizon: int = 0) -> Float32Array:
        differences = self._compute_tree_differences(rows, logits, self.get_id_table(), self.list_served_ensembles())
        if self.blend.weights[SECOND_TRUNK]:
            differences[SECOND_TRUNK] = self.second_trunk.compute_logits_at(rows, horizon) - logits
        return self.blend.compute_logits(logits, differences)

    def refine_candidate_logits(
        self, context: PartialRows, candidates: PartialRows, logits: Float32Array, horizon: int
    ) -> Float32Array:
        differences = np.zeros((len(PARTS), len(logits)), np.float32)
        if parts := self.list_served_ensembles():
            arguments = self.get_id_table(), self.tree_fields, self.fill_values
            inputs = tree_inputs.build_candidate_columns(context, candidates, logits, *arguments)
            self._fill_tree_differences(differences, logits, parts, *inputs)
        if self.blend.weights[SECOND_TRUNK]:
            differences[SECOND_TRUNK] = (
                self.second_trunk.compute_candidate_logits(context, candidates, horizon) - logits
            )
        return self.blend.compute_logits(logits, differences)

    def _fill_tree_differences(
        self, differences: Float32Array, logits: Float32Array, parts: list[int], *inputs: Any
    ) -> None:
        """`inputs` are the arguments of `TreeEnsemble.predict`."""
        for part in parts:
            output = self.ensembles[part].predict(*inputs)
            differences[part] = output - logits if part == DIRECT_TREES else output

    def _compute_tree_differences(
        self, rows: SparseRows, logits: Float32Array, id_table: Float32Array, parts: list[int]
    ) -> Float32Array:
        """Return (len(PARTS), row_count): the difference from `logits` of the ensembles in `parts`, and otherwise 0."""
        differences = np.zeros((len(PARTS), len(rows)), np.float32)
        shard = self.model.shard

        def score_chunk(start: int) -> None:
            chunk = slice(start, min(start + _SCORING_CHUNK_ROWS, len(rows)))
            chunk_rows = rows.take(np.r_[chunk]) if len(rows) > _SCORING_CHUNK_ROWS else rows
            arguments = id_table, shard, self.tree_fields, self.fill_values
            columns = tree_inputs.build_columns(chunk_rows, logits[chunk], *arguments)
            self._fill_tree_differences(differences[:, chunk], logits[chunk], parts, columns)

        starts = range(0, len(rows) if parts else 0, _SCORING_CHUNK_ROWS)
        is_sharded = type(shard) is not TableShard  # collectives must be called in order, from one thread
        thread_count = 1 if is_sharded else min(get_core_count(self.settings.threads), max(len(starts), 1))
        parallel_map(score_chunk, starts, thread_count)
        return differences

    def state(self) -> StateDict:
        return super().state() | {
            "second_trunk": self.second_trunk.state(),
            "training_set": self.training_set.state_dict(),
            "ensembles": [[part, ensemble.state_dict()] for part, ensemble in self.ensembles.items()],
            "tree_fields": self.tree_fields,
            "fill_values": self.fill_values,
            "refit_count": self.refit_count,
            "blend": self.blend.state_dict(),
        }

    def restore(self, state: StateDict) -> None:
        super().restore(state)
        self.second_trunk.restore(state["second_trunk"])
        self.training_set.load_state_dict(state["training_set"])
        self.ensembles = {part: TreeEnsemble.from_state_dict(trees) for part, trees in state["ensembles"]}
        self.tree_fields, self.fill_values = state["tree_fields"], state["fill_values"]
        self.refit_count = state["refit_count"]
        self.blend.load_state_dict(state["blend"])


def _to_logits(probabilities: Float32Array) -> Float32Array:
    with np.errstate(divide="ignore"):
        return np.clip(np.log(probabilities) - np.log1p(-probabilities), -MAX_LOGIT, MAX_LOGIT)
