"""Backtest retraining policies on your click log, then run the winner as your daily job."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradcast import fork  # noqa: F401 (registers its hooks, which must precede any fork)
from gradcast.distributed.runtime import join_ranks
from gradcast.errors import InputError, Stopped

if TYPE_CHECKING:
    from gradcast.backtesting.backtest import backtest
    from gradcast.batch_explanation import write_explanations
    from gradcast.batch_prediction import write_predictions
    from gradcast.config import Settings
    from gradcast.daily.promote import promote
    from gradcast.daily.rollback import rollback
    from gradcast.daily.status import status
    from gradcast.daily.update import update
    from gradcast.learner import Learner
    from gradcast.report.history import write_report
    from gradcast.simulation import simulate

__all__ = [
    "InputError",
    "Learner",
    "Settings",
    "Stopped",
    "backtest",
    "join_ranks",
    "promote",
    "rollback",
    "simulate",
    "status",
    "update",
    "write_explanations",
    "write_predictions",
    "write_report",
]

# Imported on first use, so that `gradcast --help` does not wait for Polars and Numba.
_MODULE_BY_NAME = {
    "Learner": "gradcast.learner",
    "Settings": "gradcast.config",
    "backtest": "gradcast.backtesting",
    "promote": "gradcast.daily.promote",
    "rollback": "gradcast.daily.rollback",
    "simulate": "gradcast.simulation",
    "status": "gradcast.daily.status",
    "update": "gradcast.daily.update",
    "write_explanations": "gradcast.batch_explanation",
    "write_predictions": "gradcast.batch_prediction",
    "write_report": "gradcast.report.history",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'gradcast' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
