"""A backtest from end to end: read the log, compare the policies, write the results."""

from gradcast.backtesting.backtest import backtest
from gradcast.backtesting.result import BacktestResult

__all__ = ["BacktestResult", "backtest"]
