"""LightGBM and CatBoost on raw numeric columns, native categorical columns and each column's decayed label rates."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from benchmarks.real_logs import compute_logloss

DECAYS = (0.25, 0.84, 1)
MAX_CATEGORIES = 2000  # a column with more distinct values is not a native categorical column


@dataclass(frozen=True)
class TreeSetting:
    library: str
    parameters: dict
    uses_rates: bool = True
    uses_categories: bool = False
    refit_count: int = 24  # over the scored periods; the features are fresh in every period


_SMALL = {"num_leaves": 7, "learning_rate": 0.1, "min_data_in_leaf": 200, "num_iterations": 100}
_LARGE = {"num_leaves": 31, "learning_rate": 0.05, "min_data_in_leaf": 200, "num_iterations": 150}
_REGULARIZED = {"num_leaves": 7, "learning_rate": 0.03, "min_data_in_leaf": 2000, "num_iterations": 100}
LIGHTGBM_SETTINGS = [
    TreeSetting("lightgbm", _SMALL),
    TreeSetting("lightgbm", _LARGE, uses_categories=True),
    TreeSetting("lightgbm", _REGULARIZED),
    TreeSetting("lightgbm", _LARGE | {"num_iterations": 200}, uses_rates=False, uses_categories=True),
]
_CATBOOST = {"iterations": 250, "learning_rate": 0.1, "depth": 6, "border_count": 128, "max_ctr_complexity": 1}
CATBOOST_SETTINGS = [
    TreeSetting("catboost", _CATBOOST, refit_count=8),
    TreeSetting("catboost", _CATBOOST, uses_rates=False, uses_categories=True, refit_count=8),
]


def build_features(periods, setting):
    """Return each period's feature matrix, from earlier periods' labels only, and the categorical column count.

    The categorical columns come first.
    """
    table = pl.concat([columns for columns, _ in periods if len(columns)])
    codes = [column.rank("dense").fill_null(0).to_numpy() for column in table]
    categories = [
        code
        for code, column in zip(codes, table, strict=True)
        if setting.uses_categories and not column.dtype.is_numeric() and code.max() < MAX_CATEGORIES
    ]
    raw_columns = categories + [column.cast(pl.Float32).to_numpy() for column in table if column.dtype.is_numeric()]
    codes = codes if setting.uses_rates else []
    sums = [np.zeros((2, len(DECAYS), code.max() + 1), np.float32) for code in codes]  # (rows and positives, decay, id)
    decays = np.array(DECAYS, np.float32)[:, None]
    matrices, start, positive_count = [], 0, 0.0
    for _, labels in periods:
        rows = slice(start, start + len(labels))
        prior = (positive_count + 1) / (start + 2)
        parts = [column[rows] for column in raw_columns]
        for code, column_sums in zip(codes, sums, strict=True):
            row_counts, positive_counts = column_sums[:, :, code[rows]]
            parts += [*row_counts, *((positive_counts + 5 * prior) / (row_counts + 5))]
            column_sums *= decays
            increments = [np.bincount(code[rows], weights, column_sums.shape[2]) for weights in (None, labels)]
            column_sums += np.stack(increments)[:, None]
        matrices.append(np.column_stack(parts or [np.zeros(len(labels))]).astype(np.float32))
        start = rows.stop
        positive_count += labels.sum()
    return matrices, len(categories)


def fit_lightgbm(matrix, labels, category_count, parameters, thread_count):
    import lightgbm

    dataset = lightgbm.Dataset(matrix, labels, categorical_feature=list(range(category_count)))
    model = lightgbm.train({"objective": "binary", "verbose": -1, "num_threads": thread_count} | parameters, dataset)
    return lambda rows: model.predict(rows, num_threads=thread_count)


def fit_catboost(matrix, labels, category_count, parameters, thread_count):
    import catboost
    import pandas as pd

    def to_frame(rows):
        return pd.DataFrame(rows).astype(dict.fromkeys(range(category_count), int))

    options = {"verbose": False, "allow_writing_files": False, "thread_count": thread_count}
    model = catboost.CatBoostClassifier(**options, **parameters)
    model.fit(to_frame(matrix), labels, cat_features=list(range(category_count)))
    return lambda rows: model.predict_proba(to_frame(rows), thread_count=thread_count)[:, 1]


def run_backtest(periods, warmup, setting, thread_count):
    """Return the mean next-period logloss."""
    matrices, category_count = build_features(periods, setting)
    fit = {"lightgbm": fit_lightgbm, "catboost": fit_catboost}[setting.library]
    refit_interval = -(-(len(periods) - warmup) // setting.refit_count)
    first_index = int(setting.uses_rates)  # the first period has no rates
    losses = []
    for index in range(warmup, len(periods)):
        if (index - warmup) % refit_interval == 0:
            labels = np.concatenate([labels for _, labels in periods[first_index:index]])
            matrix = np.concatenate(matrices[first_index:index])
            predict = fit(matrix, labels, category_count, setting.parameters, thread_count)
        if len(matrices[index]):
            losses.append(compute_logloss(periods[index][1], predict(matrices[index])))
    return float(np.mean(losses))
