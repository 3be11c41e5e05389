"""`GradcastClassifier`: a `Learner` behind scikit-learn's estimator interface."""

import inspect
import re
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse
from scipy.special import logit

from gradcast.config import Settings
from gradcast.errors import InputError, require_extra
from gradcast.learner import Learner
from gradcast.logs.readers.frames import convert_to_polars
from gradcast.native.types import Float64Array

with require_extra("sklearn", "gradcast.sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["GradcastClassifier"]

type TimeColumns = str | int | list[str | int]

# Columns that are added to X. `y` and `sample_weight` take the place of the settings `label` and `weight`.
_LABEL_COLUMN, _WEIGHT_COLUMN, _PERIOD_COLUMN = "gradcast_label", "gradcast_weight", "gradcast_period"
_SETTING_NAMES = [name for name in Settings.model_fields if name not in ("time", "label", "weight", "impressions")]
_MAX_DEFAULT_PERIODS, _MIN_DEFAULT_PERIOD_ROWS = 10, 100  # when there is no time column
_MAX_SPARSE_COLUMNS = 256


class GradcastClassifier(ClassifierMixin, BaseEstimator):
    """A binary classifier that learns its rows period by period, and predicts the period after them.

    Args:
        time: The time column of X, by name or by index, or a list of its year, month and day columns.
            Without one, the rows must be in time order: `fit` splits them
            into `split` periods (by default, up to 10), and each `partial_fit` adds `split` more (by default, 1).
        config: A TOML file, such as a backtest's `config.toml`.
        **settings: Any other setting of `Learner`, such as `period`, `policy`, `model` or `lr`. Each is a parameter
            for `set_params` and grid search. None selects its default.

    Attributes:
        learner_: The fitted `Learner`, for `explain`, `rank` and `save`. An array's columns are named x0, x1, ….
        classes_: The two labels, sorted. The second is the positive class.

    Example:
        >>> import gradcast
        >>> log = gradcast.simulate(periods=4, rows=200)
        >>> classifier = GradcastClassifier(time="time", policy="iu", model="fm", lr=0.1)
        >>> classifier.fit(log.drop("label"), log["label"]).predict_proba(log.drop("label").tail(5)).shape
        (5, 2)
    """

    split: int | None
    learner_: Learner
    classes_: NDArray[Any]

    def __init__(self, time: TimeColumns | None = None, *, config: str | Path | None = None, **settings: Any) -> None:
        if unknown_names := settings.keys() - _SETTING_NAMES:
            raise TypeError(f'GradcastClassifier has no parameter "{min(unknown_names)}"')
        self.time = time
        self.config = config
        for name in _SETTING_NAMES:
            setattr(self, name, settings.get(name))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.classifier_tags.poor_score = True  # one epoch is too little for the checks' 200 rows
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_")

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Discard what was learned, and learn the periods of X in time order.

        Args:
            X: A pandas or Polars frame, or an array. Categorical columns need no encoding.
            y: Each row's label, of any two values.
            sample_weight: Each row's weight.

        Returns:
            This classifier.
        """
        if self.__sklearn_is_fitted__():
            del self.learner_
        return self._learn_rows(X, y, None, sample_weight, _MAX_DEFAULT_PERIODS)

    def partial_fit(
        self, X: Any, y: ArrayLike, classes: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn more periods. With a time column, each must be complete and later than those already learned.

        Args:
            X: As for `fit`.
            y: Each row's label.
            classes: The two labels. Needed only if the first call's `y` lacks one.
            sample_weight: Each row's weight.

        Returns:
            This classifier.
        """
        return self._learn_rows(X, y, classes, sample_weight, 1)

    def predict_proba(self, X: Any) -> Float64Array:
        """Return (row_count, 2): the probability of each of `classes_`."""
        check_is_fitted(self)
        probabilities = self.learner_.predict(self._read_table(X, is_first_call=False))
        return np.column_stack([1 - probabilities, probabilities])

    def decision_function(self, X: Any) -> Float64Array:
        """Return each row's logit of the positive class."""
        return logit(self.predict_proba(X)[:, 1])

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each row's more probable label."""
        is_positive = self.predict_proba(X)[:, 1] > 0.5
        return self.classes_[is_positive.astype(np.intp)]

    def _learn_rows(
        self, X: Any, y: ArrayLike, classes: ArrayLike | None, sample_weight: ArrayLike | None, max_period_count: int
    ) -> Self:
        is_first_call = not self.__sklearn_is_fitted__()
        table = self._read_table(X, is_first_call)
        if y is None:
            raise InputError("GradcastClassifier requires y to be passed, but the target y is None")
        labels = column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y"), warn=True)
        weights = np.ones(len(table)) if sample_weight is None else column_or_1d(sample_weight, dtype=np.float64)
        check_consistent_length(table, labels, weights)
        if not weights.any():
            raise InputError("every sample_weight is zero; expected at least one positive weight")
        known_classes = _find_classes(labels, classes, None if is_first_call else self.classes_)
        learner = self._create_learner(table.columns) if is_first_call else self.learner_

        added_columns = {_LABEL_COLUMN: (labels == known_classes[1]).astype(np.int8), _WEIGHT_COLUMN: weights}
        if learner.settings.time == _PERIOD_COLUMN:
            period_count = self.split or min(max(len(table) // _MIN_DEFAULT_PERIOD_ROWS, 1), max_period_count)
            added_columns[_PERIOD_COLUMN] = len(learner.journal) + np.arange(len(table)) * period_count // len(table)
        try:
            learner.update(table.hstack(pl.DataFrame(added_columns)))
        except InputError as error:
            raise InputError(_translate_message(str(error))) from None
        self.learner_, self.classes_ = learner, known_classes
        return self

    def _create_learner(self, column_names: list[str]) -> Learner:
        options: dict[str, Any] = {name: getattr(self, name) for name in _SETTING_NAMES}
        time = None
        if self.time is not None:
            keys = self.time if isinstance(self.time, list | tuple) else [self.time]
            time = ",".join(_get_column_name(key, column_names) for key in keys)
        settings = Settings.resolve(self.config, time=time, **options)
        options = {"label": _LABEL_COLUMN, "weight": _WEIGHT_COLUMN}
        if not settings.time:
            options |= {"time": _PERIOD_COLUMN, "period": "number"}
            if "keep" not in settings.model_fields_set:  # in a table that is not a log, separable classes are normal
                options["keep"] = column_names
        return Learner(settings.replace(split=None), **options)

    def _read_table(self, X: Any, is_first_call: bool) -> pl.DataFrame:
        """Convert X, and check its columns against those of the first call."""
        if issparse(X):
            if X.shape[-1] > _MAX_SPARSE_COLUMNS:
                raise InputError(
                    f"X is sparse, with {X.shape[-1]:,} columns; expected at most {_MAX_SPARSE_COLUMNS}. "
                    "Pass categorical columns as they are, without one-hot encoding"
                )
            X = X.toarray()
        if not (hasattr(X, "columns") and all(X.shape)):  # `check_array` also rejects an empty frame
            X = check_array(X, dtype=None, ensure_all_finite=False)
        validate_data(self, X, reset=is_first_call, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(self.n_features_in_)])
        if not hasattr(X, "columns"):
            is_object = X.dtype == object  # its cells may have any type
            cells = [dict(zip(names, row, strict=True)) for row in X.tolist()] if is_object else None
            return convert_to_polars(cells or dict(zip(names, X.T, strict=True)), "X")
        columns = convert_to_polars(X, "X").get_columns()  # a pandas frame's named index levels come first
        time_levels = [column for column in columns[: -len(names)] if column.name == self.time]
        features = [column.alias(name) for column, name in zip(columns[-len(names) :], names, strict=True)]
        return pl.DataFrame([*features, *time_levels])


def _translate_message(message: str) -> str:
    """Name the estimator's arguments in a reader's message, instead of the added columns and command-line options."""
    message = re.sub(f', "({_LABEL_COLUMN}|{_WEIGHT_COLUMN}|{_PERIOD_COLUMN})"', "", message)  # in a list of columns
    message = message.replace(f'weight "{_WEIGHT_COLUMN}"', "sample_weight").replace(f'label "{_LABEL_COLUMN}"', "y")
    message = re.sub(r"^the table\b", "X", message)
    return re.sub(r"(?<= )--([a-z-]+)", lambda match: f"`{match[1].replace('-', '_')}`", message)


def _get_column_name(key: str | int, column_names: list[str]) -> str:
    if not isinstance(key, int | np.integer):
        return key
    if not -len(column_names) <= key < len(column_names):
        raise InputError(f"time is the column index {key}, but X has {len(column_names)} columns")
    return column_names[key]


def _find_classes(labels: NDArray[Any], classes: ArrayLike | None, fitted_classes: NDArray[Any] | None) -> NDArray[Any]:
    """Return the two classes, and check that `labels` and `classes` agree with them."""
    check_classification_targets(labels)
    result = np.unique(labels if classes is None else classes) if fitted_classes is None else fitted_classes
    if len(result) > 2:
        raise InputError(f"Only binary classification is supported. y has {len(result)} classes")
    if len(result) < 2:
        raise InputError("y has only one class; expected two, or both as `classes` in the first call of partial_fit")
    if classes is not None and not np.array_equal(np.unique(classes), result):
        raise InputError(f"classes is {classes!r}, but an earlier call had {result.tolist()}")
    if len(unknown_labels := labels[~np.isin(labels, result)]):
        raise InputError(f"y has the label {unknown_labels.tolist()[0]!r}; expected one of {result.tolist()}")
    return result


def _declare_parameters() -> None:
    """List every setting in the constructor's signature, from which scikit-learn reads an estimator's parameters."""
    *parameters, _ = inspect.signature(GradcastClassifier.__init__).parameters.values()
    parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _SETTING_NAMES]
    vars(GradcastClassifier.__init__)["__signature__"] = inspect.Signature(parameters)


_declare_parameters()
